// The bits of a scan.
#pragma once

#include <vector>

#include "common.h"

namespace bl::image {

// Reads without bounds checks or branches; ScanData says how far that is safe.
struct Bits {
  const uint8_t* next;
  uint64_t word = 0;   // the coming bits, from the top
  uint32_t count = 0;  // how many of them may be dropped

  // Makes at least 56 bits ready.
  BL_INLINE void refill() {
    uint64_t bytes;
    std::memcpy(&bytes, next, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    bytes = __builtin_bswap64(bytes);
#endif
    word |= bytes >> count;
    next += (count ^ 63) >> 3;
    count |= 56;
  }
  // 1 <= n <= 32.
  BL_INLINE uint64_t peek(uint32_t n) const { return word >> (-n & 63); }
  BL_INLINE void drop(uint32_t n) { word <<= n, count -= n; }
  // 0 <= n <= 32.
  BL_INLINE uint32_t take(uint32_t n) {
    uint32_t value = uint32_t(word >> 1 >> (63 - n));
    drop(n);
    return value;
  }
  // A number of `size` bits, which is negative if the first of them is 0.
  BL_INLINE int take_signed(uint32_t size) {
    int negative = int(word >> 63) - 1;
    return int(take(size)) + (negative & (1 - (1 << size)));
  }
};

// A scan's data without its stuffed bytes, cut into intervals at its restart markers.
// Call `before_mcu` ahead of each MCU and `finish` after the last: then no read leaves the buffer.
class ScanData {
 public:
  static constexpr int kNoMarker = -1;

  // Loads the scan that starts at `at`, and returns where its closing marker is, or else `end`.
  const uint8_t* load(const uint8_t* at, const uint8_t* end, int restart_every);
  size_t size() const { return ends_.back(); }
  int closing_marker() const { return closing_; }
  Bits start() { return Bits{open(0)}; }

  // Returns whether a new interval begins, which resets the decoder's predictions.
  BL_INLINE bool before_mcu(Bits& bits) {
    if (__builtin_expect(mcus_left_-- > 0 && bits.next <= limit_, 1)) return false;
    finish(bits);  // throws if `bits` is past the limit
    bits = Bits{open(interval_ + 1)};
    --mcus_left_;
    return true;
  }
  // Checks that the MCUs used up the interval. That is how most damage shows, since JPEG has no checksum.
  BL_INLINE void finish(const Bits& bits) const { check_end(bits.next, bits.count); }

 private:
  // These take and give plain numbers, so that the caller's Bits can stay in registers.
  const uint8_t* open(size_t interval);
  void check_end(const uint8_t* next, uint32_t count) const;

  Buffer<uint8_t> bytes_;
  std::vector<size_t> ends_;
  size_t interval_ = 0;
  int closing_ = kNoMarker;
  int64_t restart_every_ = 0, mcus_left_ = 0;
  const uint8_t* limit_ = nullptr;
};

}  // namespace bl::image
