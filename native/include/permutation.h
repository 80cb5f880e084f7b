// A keyed permutation of [0, n) that is computed, not stored. It is part of the state's format.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu.h"
#include "hash.h"

namespace bl {

constexpr uint64_t kMaxPermutation = uint64_t(1) << 62;

// A Feistel network on a few bits reaches few orders, and unevenly, so small n get a Fisher-Yates shuffle. Larger
// ones get a network on the next power of two, applied again until the value is below n.
class Permutation {
 public:
  Permutation(uint64_t n, uint64_t seed) : n_(n) {
    const uint64_t key = mix(seed, n);
    if (n <= kSmall) {
      for (uint64_t i = 0; i < n; ++i) table_[i] = uint8_t(i);
      for (uint64_t i = 1; i < n; ++i) std::swap(table_[i], table_[below(mix(key, i), i + 1)]);
      return;
    }
    const int bits = 64 - __builtin_clzll(n - 1);
    low_bits_ = bits / 2;
    high_bits_ = bits - low_bits_;
    rounds_ = bits < 12 ? kMostRounds : 8;  // narrow halves mix slowly
    for (int r = 0; r < rounds_; ++r) keys_[r] = uint32_t(mix(key, r) >> 32);
  }

  // The caller has checked that position < n.
  uint64_t operator()(uint64_t position) const {
    if (n_ <= kSmall) return table_[position];
    do pass(&position, &position, 1);
    while (position >= n_);
    return position;
  }

  // The same for many positions, several times as fast. `out` may be `positions`.
  void apply(const int64_t* positions, int64_t* out, size_t count) const {
    if (n_ <= kSmall) {
      for (size_t i = 0; i < count; ++i) out[i] = table_[positions[i]];
    } else if (has_avx512()) {
      walk_avx512(positions, out, count);
    } else if (has_avx2()) {
      walk_avx2(positions, out, count);
    } else {
      walk(positions, out, count);
    }
  }

 private:
  static constexpr uint64_t kSmall = 64;
  static constexpr int kMostRounds = 20;
  static constexpr size_t kBlock = 512;

  static BL_INLINE uint32_t round(uint32_t half, uint32_t key) {
    uint32_t x = (half ^ key) * 0x21f0aaadU;
    return (x ^ (x >> 15)) * 0xd35a2d97U;
  }

  BL_INLINE void pass(const uint64_t* values, uint64_t* out, size_t count) const {
    uint32_t low[kBlock], high[kBlock];
    const int low_bits = low_bits_, high_bits = high_bits_;
    const uint32_t low_mask = (1U << low_bits) - 1, high_mask = (1U << high_bits) - 1;
    for (size_t i = 0; i < count; ++i) {
      low[i] = uint32_t(values[i]) & low_mask;
      high[i] = uint32_t(values[i] >> low_bits);
    }
    for (int r = 0; r < rounds_; r += 2) {
      const uint32_t first = keys_[r], second = keys_[r + 1];
      for (size_t i = 0; i < count; ++i) {
        high[i] = (high[i] + (round(low[i], first) >> (32 - high_bits))) & high_mask;
        low[i] = (low[i] + (round(high[i], second) >> (32 - low_bits))) & low_mask;
      }
    }
    for (size_t i = 0; i < count; ++i) out[i] = uint64_t(high[i]) << low_bits | low[i];
  }

  BL_INLINE void walk(const int64_t* positions, int64_t* out, size_t count) const {
    const uint64_t n = n_;
    for (size_t first = 0; first < count; first += kBlock) {
      const size_t size = std::min(kBlock, count - first);
      uint64_t values[kBlock], *const block = reinterpret_cast<uint64_t*>(out + first);
      uint32_t places[kBlock];  // of the values that are not below n yet
      size_t left = 0;
      pass(reinterpret_cast<const uint64_t*>(positions + first), block, size);
      for (size_t i = 0; i < size; ++i) places[left] = uint32_t(i), left += block[i] >= n;
      while (left) {
        for (size_t i = 0; i < left; ++i) values[i] = block[places[i]];
        pass(values, values, left);
        size_t outside = 0;
        for (size_t i = 0; i < left; ++i) {
          block[places[i]] = values[i];
          places[outside] = places[i];
          outside += values[i] >= n;
        }
        left = outside;
      }
    }
  }

  BL_AVX2 void walk_avx2(const int64_t* positions, int64_t* out, size_t count) const { walk(positions, out, count); }
  BL_AVX512 void walk_avx512(const int64_t* positions, int64_t* out, size_t count) const {
    walk(positions, out, count);
  }

  uint64_t n_;
  int low_bits_ = 0, high_bits_ = 0, rounds_ = 0;
  uint32_t keys_[kMostRounds];
  uint8_t table_[kSmall];
};

}  // namespace bl
