// Copying one row out of a file, as it is or widened to int64.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cpu.h"

namespace bl {

struct Copier {
  void (*copy)(const char* from, char* to, int64_t count);
  int64_t item_bytes, out_bytes;
};

inline void copy_floats(const char* from, char* to, int64_t count) {
  if (count == 1)
    std::memcpy(to, from, 4);  // a label: not worth a call
  else
    std::memcpy(to, from, 4 * count);
}

template <class T>
BL_INLINE void widen_loop(const char* __restrict from, char* __restrict to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    T item;  // neither side need be aligned
    std::memcpy(&item, from + i * sizeof(T), sizeof(T));
    int64_t wide = static_cast<int64_t>(item);
    std::memcpy(to + i * 8, &wide, 8);
  }
}

template <class T>
void widen(const char* from, char* to, int64_t count) {
  widen_loop<T>(from, to, count);
}

template <class T>
BL_AVX2 void widen_avx2(const char* from, char* to, int64_t count) {
  widen_loop<T>(from, to, count);
}

template <class T>
Copier widener() {
  return {has_avx2() ? widen_avx2<T> : widen<T>, sizeof(T), 8};
}

// `kind` is NumPy's code for the items, without the byte order.
inline Copier copier(const std::string& kind) {
  if (kind == "f4") return {copy_floats, 4, 4};
  if (kind == "u1") return widener<uint8_t>();
  if (kind == "i1") return widener<int8_t>();
  if (kind == "u2") return widener<uint16_t>();
  if (kind == "i2") return widener<int16_t>();
  if (kind == "u4") return widener<uint32_t>();
  if (kind == "i4") return widener<int32_t>();
  if (kind == "u8" || kind == "i8") return widener<int64_t>();
  throw std::invalid_argument("cannot read items of type " + kind);
}

}  // namespace bl
