// Baseline and extended sequential scans (ITU-T T.81, annex F). Most of an image's time is spent here.
#include "jpeg.h"

namespace bl::image {

namespace {

// One of an MCU's blocks.
struct Member {
  const Codes* dc;
  const Pairs* ac;
  int part;
  Block* first;  // its place in the first MCU that is kept
  int step;      // from there to the next MCU's
};

struct Walk {
  ScanData& data;
  Bits bits;
  Member members[10];
  int count;
  uint32_t predictions[4];
};

// Reads one symbol, and returns the number of the last coefficient now known.
template <bool kKeep>
BL_INLINE size_t read_one(Bits& bits, const Codes& codes, size_t k, int16_t* out) {
  bits.refill();
  int symbol = codes.read(bits), run = symbol >> 4, size = symbol & 15;
  if (!size) return run == 15 ? k + 16 : 63;
  k += run + 1;
  if (k > 63) throw Damaged("its pixel data overruns a block");
  int value = bits.take_signed(size);
  if (kKeep) out[kPlace[k]] = int16_t(value);
  return k;
}

// Needs kLookBits ready, and leaves as many. `k` is the number of the last coefficient known.
template <bool kKeep>
BL_INLINE void read_ac(Bits& bits, const Pairs& table, int16_t* out) {
  static_assert(2 * Pairs::kMostBits + kLookBits <= 56, "one refill must serve two steps and the lookup after them");
  size_t k = 0, index, next;
  uint32_t used;
  auto look = [&]() __attribute__((always_inline)) {
    index = bits.peek(kLookBits);
    used = table.steps[index].bits;
    next = k + table.steps[index].advance;
  };
  auto step = [&](bool with_last) __attribute__((always_inline)) {
    if (kKeep) {
      const Pairs::Values& values = table.values[index];
      out[kPlace[k + values.first_advance]] = values.first;
      if (with_last) out[kPlace[next]] = int16_t(bits.peek(used) + values.last_bias);
    }
    bits.drop(used);
    k = next;
  };
  for (;;) {
    for (;;) {
      look();
      bits.refill();  // after the lookup, which then need not wait for it
      if (next >= 63) break;
      step(true);
      look();
      if (next >= 63) break;
      step(true);
    }
    if (__builtin_expect(next - Pairs::kEndOfBlock < 63, 1)) return step(false);
    if (next == 63) return step(true);
    // A long code, or a block that is full after the first symbol of the two.
    k = read_one<kKeep>(bits, table.codes, k, out);
    if (k >= 63) return;
  }
}

template <bool kKeep>
BL_INLINE void read_mcus(Walk& walk, int count) {
  Bits bits = walk.bits;  // a local copy stays in registers
  for (int mcu = 0; mcu < count; ++mcu) {
    if (walk.data.before_mcu(bits)) std::fill_n(walk.predictions, 4, 0);
    for (const Member* member = walk.members; member < walk.members + walk.count; ++member) {
      bits.refill();
      uint32_t dc = walk.predictions[member->part] += bits.take_signed(member->dc->read(bits));
      int16_t* out = kKeep ? member->first[mcu * member->step].at : nullptr;
      if (kKeep) out[0] = int16_t(dc);
      read_ac<kKeep>(bits, *member->ac, out);
    }
  }
  walk.bits = bits;
}

template <bool kKeep>
void read_portable(Walk& walk, int count) {
  read_mcus<kKeep>(walk, count);
}

#ifdef BL_WIDE
template <bool kKeep>
BL_WIDE void read_wide(Walk& walk, int count) {
  read_mcus<kKeep>(walk, count);
}
#endif

}  // namespace

void Jpeg::read_sequential(const Scan& scan) {
  Walk walk{data_, data_.start(), {}, 0, {}};
  Span columns, rows;  // the MCUs to keep
  int heights[4];
  for (int i = 0; i < scan.count; ++i) {
    const Scan::Part& part = scan.parts[i];
    int dc = 0, ac = 0;  // the first part with the same table
    while (scan.parts[dc].dc != part.dc) ++dc;
    while (scan.parts[ac].ac != part.ac) ++ac;
    if (dc == i) codes_[i].build(part.dc, true);
    if (ac == i) ac_[i].build(part.ac);

    const Plane& plane = planes_[part.component];
    int h = scan.count > 1 ? frame_.components[part.component].h : 1;
    int v = heights[i] = scan.count > 1 ? frame_.components[part.component].v : 1;
    for (int block = 0; block < h * v; ++block) {
      Block* first = plane.blocks.data() + block / h * plane.columns.size() + block % h;
      walk.members[walk.count++] = {&codes_[dc], &ac_[ac], i, first, h};
    }
    columns = {plane.columns.begin / h, std::min(plane.columns.end / h, scan.columns)};
    rows = {plane.rows.begin / v, std::min(plane.rows.end / v, scan.rows)};
  }
  watch_.lap(kTables);

  auto keep = BL_PICK(wide_, read_wide<true>, read_portable<true>);
  auto pass = BL_PICK(wide_, read_wide<false>, read_portable<false>);
  pass(walk, rows.begin * scan.columns + columns.begin);
  for (int row = rows.begin; row < rows.end; ++row) {
    if (row > rows.begin) pass(walk, scan.columns - columns.size());
    keep(walk, columns.size());
    watch_.lap(kEntropy);
    for (int i = 0; i < scan.count; ++i) transform(planes_[scan.parts[i].component], row * heights[i], heights[i]);
    watch_.lap(kIdct);
  }
  pass(walk, (scan.rows - rows.end) * scan.columns + scan.columns - columns.end);
  data_.finish(walk.bits);
  watch_.lap(kEntropy);
}

}  // namespace bl::image
