// Progressive scans (ITU-T T.81, annex G). To pass over a block it is enough to know which of its coefficients are not
// zero, so outside the region a block is one 64-bit word.
#include "jpeg.h"

namespace bl::image {

namespace {

constexpr char kOverrun[] = "its pixel data overruns a block";

// The block's coefficients, or null outside the region.
BL_INLINE int16_t* kept(const Plane& plane, int column, int row) {
  if (!plane.rows.has(row) || !plane.columns.has(column)) return nullptr;
  return plane.blocks.data()[size_t(row - plane.rows.begin) * plane.columns.size() + column - plane.columns.begin].at;
}

// Checks that the scan continues where the ones before it stopped.
void advance(Plane& plane, const Scan& scan) {
  bool fits = scan.first == 0 || plane.reached[0] >= 0;
  for (int k = scan.first; k <= scan.last; ++k) {
    fits &= plane.reached[k] == (scan.high ? scan.high : -1);
    plane.reached[k] = int8_t(scan.low);
  }
  if (!fits) throw Damaged("its progressive scans do not follow one another");
}

void read_dc(ScanData& data, const Scan& scan, const Frame& frame, const Plane* planes, const Codes* codes) {
  Bits bits = data.start();
  uint32_t predictions[4] = {};
  for (int row = 0; row < scan.rows; ++row) {
    for (int column = 0; column < scan.columns; ++column) {
      if (data.before_mcu(bits)) std::fill_n(predictions, 4, 0);
      for (int i = 0; i < scan.count; ++i) {
        int c = scan.parts[i].component;
        int h = scan.count > 1 ? frame.components[c].h : 1, v = scan.count > 1 ? frame.components[c].v : 1;
        for (int y = row * v; y < (row + 1) * v; ++y) {
          for (int x = column * h; x < (column + 1) * h; ++x) {
            bits.refill();
            uint32_t value = scan.high ? bits.take(1) : predictions[i] += bits.take_signed(codes[i].read(bits));
            if (int16_t* out = kept(planes[c], x, y)) out[0] = int16_t(out[0] | value << scan.low);
          }
        }
      }
    }
  }
  data.finish(bits);
}

// The first bits of a band. Returns how many further blocks have nothing new in it.
BL_INLINE uint32_t start_band(Bits& bits, const Scan& scan, const Codes& codes, uint64_t& nonzero, int16_t* out) {
  for (int k = scan.first; k <= scan.last; ++k) {
    bits.refill();
    int symbol = codes.read(bits), run = symbol >> 4, size = symbol & 15;
    if (!size && run < 15) return (1 << run) + bits.take(run) - 1;
    k += run;
    if (!size) continue;
    if (k > scan.last) throw Damaged(kOverrun);
    int value = bits.take_signed(size);
    nonzero |= uint64_t(1) << k;
    if (out) out[kPlace[k]] = int16_t(uint32_t(value) << scan.low);
  }
  return 0;
}

// Reads one more bit of each coefficient in `which`.
BL_INLINE void correct(Bits& bits, uint64_t which, int low, int16_t* out) {
  int count = __builtin_popcountll(which);
  for (;;) {
    int now = std::min(count, 32);
    bits.refill();
    uint64_t word = bits.word;
    bits.drop(now);
    for (int i = 0; out && i < now; ++i, which &= which - 1, word <<= 1) {
      int16_t& value = out[kPlace[__builtin_ctzll(which)]];
      value = int16_t(value + ((value >> 15) | 1) * int(word >> 63 << low));
    }
    if (!(count -= now)) return;
  }
}

// One more bit of a band, whose coefficients are the bits of `band`. Returns as start_band does.
BL_INLINE uint32_t refine_band(Bits& bits, uint64_t band, int low, const Codes& codes, uint64_t& nonzero,
                               int16_t* out) {
  uint64_t known = nonzero & band, zeros = ~nonzero & band;
  while (known | zeros) {
    bits.refill();
    int symbol = codes.read(bits), run = symbol >> 4, size = symbol & 15;
    if (!size && run < 15) {
      uint32_t blocks = (1 << run) + bits.take(run) - 1;
      correct(bits, known, low, out);
      return blocks;
    }
    if (size > 1) throw Damaged("its pixel data holds an invalid code");
    int sign = int(bits.take(size)) * 2 - 1;
    for (; run; --run) zeros &= zeros - 1;
    if (size && !zeros) throw Damaged(kOverrun);
    uint64_t target = zeros & -zeros, passed = known & (target - 1);
    correct(bits, passed, low, out);
    known ^= passed, zeros ^= target;
    if (size) {
      nonzero |= target;
      if (out) out[kPlace[__builtin_ctzll(target)]] = int16_t(sign * (1 << low));
    }
  }
  return 0;
}

BL_INLINE void read_ac(ScanData& data, const Scan scan, const Plane& plane, const Codes& codes) {
  Bits bits = data.start();
  const uint64_t band = (~uint64_t(0) << scan.first) & (~uint64_t(0) >> (63 - scan.last));
  uint64_t* nonzero = plane.nonzero.data();
  uint32_t idle = 0;
  for (int row = 0; row < scan.rows; ++row) {
    for (int column = 0; column < scan.columns; ++column, ++nonzero) {
      if (data.before_mcu(bits)) idle = 0;
      if (idle) {
        --idle;
        if (scan.high && (*nonzero & band)) correct(bits, *nonzero & band, scan.low, kept(plane, column, row));
      } else if (scan.high) {
        idle = refine_band(bits, band, scan.low, codes, *nonzero, kept(plane, column, row));
      } else {
        idle = start_band(bits, scan, codes, *nonzero, kept(plane, column, row));
      }
    }
  }
  data.finish(bits);
}

void read_ac_portable(ScanData& data, const Scan& scan, const Plane& plane, const Codes& codes) {
  read_ac(data, scan, plane, codes);
}

#ifdef BL_WIDE
BL_WIDE void read_ac_wide(ScanData& data, const Scan& scan, const Plane& plane, const Codes& codes) {
  read_ac(data, scan, plane, codes);
}
#endif

}  // namespace

void Jpeg::read_progressive(const Scan& scan) {
  for (int i = 0; i < scan.count; ++i) {
    advance(planes_[scan.parts[i].component], scan);
    if (scan.first) codes_[i].build(scan.parts[i].ac, false);
    else if (!scan.high) codes_[i].build(scan.parts[i].dc, true);
  }
  watch_.lap(kTables);
  if (scan.first) {
    BL_PICK(wide_, read_ac_wide, read_ac_portable)(data_, scan, planes_[scan.parts[0].component], codes_[0]);
  } else {
    read_dc(data_, scan, frame_, planes_, codes_);
  }
  watch_.lap(kEntropy);
}

}  // namespace bl::image
