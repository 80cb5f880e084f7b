// Copying scattered rows side by side, as they are or widened to int64.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cpu.h"

namespace bl {

struct Copier {
  void (*copy)(const char* const* rows, size_t n, int64_t count, char* out);  // n rows of `count` items each
  int64_t item_bytes, out_bytes;
};

template <class From, class To>
BL_INLINE void convert(const char* __restrict from, char* __restrict to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      From item;  // neither side need be aligned
      std::memcpy(&item, from + i * sizeof(From), sizeof(From));
      const To wide = static_cast<To>(item);
      std::memcpy(to + i * sizeof(To), &wide, sizeof(To));
    }
  }
}

// The hardware cannot see the next row coming, so each cache line that is copied asks for one of a later row.
template <class From, class To>
BL_INLINE void copy_rows(const char* const* rows, size_t n, int64_t count, char* out) {
  constexpr int64_t kLine = 64 / sizeof(From);
  if (count == 0) return;
  if (count == 1) {
    for (size_t i = 0; i < n; ++i) convert<From, To>(rows[i], out + i * sizeof(To), 1);
    return;
  }
  const int64_t bytes = count * sizeof(From);
  const size_t ahead = std::clamp<int64_t>(4096 / bytes, 1, 32);
  for (size_t i = 0; i < n; ++i, out += count * sizeof(To)) {
    const char* later = rows[std::min(i + ahead, n - 1)];
    int64_t at = 0;
    for (; at + kLine <= count; at += kLine) {
      __builtin_prefetch(later + at * sizeof(From));
      convert<From, To>(rows[i] + at * sizeof(From), out + at * sizeof(To), kLine);
    }
    __builtin_prefetch(later + bytes - 1);
    if (at == count) continue;
    __builtin_prefetch(later + at * sizeof(From));
    convert<From, To>(rows[i] + at * sizeof(From), out + at * sizeof(To), count - at);
  }
}

template <class From, class To>
void copy_baseline(const char* const* rows, size_t n, int64_t count, char* out) {
  copy_rows<From, To>(rows, n, count, out);
}

template <class From, class To>
BL_AVX2 void copy_avx2(const char* const* rows, size_t n, int64_t count, char* out) {
  copy_rows<From, To>(rows, n, count, out);
}

template <class From, class To = int64_t>
Copier make_copier() {
  return {has_avx2() ? copy_avx2<From, To> : copy_baseline<From, To>, sizeof(From), sizeof(To)};
}

// `kind` is NumPy's code for the items, without the byte order.
inline Copier copier(const std::string& kind) {
  if (kind == "f4") return make_copier<float, float>();
  if (kind == "u1") return make_copier<uint8_t>();
  if (kind == "i1") return make_copier<int8_t>();
  if (kind == "u2") return make_copier<uint16_t>();
  if (kind == "i2") return make_copier<int16_t>();
  if (kind == "u4") return make_copier<uint32_t>();
  if (kind == "i4") return make_copier<int32_t>();
  if (kind == "u8" || kind == "i8") return make_copier<int64_t>();
  throw std::invalid_argument("cannot read items of type " + kind);
}

}  // namespace bl
