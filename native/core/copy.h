#pragma once

#include <cstring>

#include "cpu.h"

namespace bl {

// Copies one row while asking for a later one. Rows are scattered, so the hardware cannot see that one coming.
BL_INLINE void copy_row(char* out, const char* from, const char* later, size_t bytes) {
  __builtin_prefetch(later);
  if (bytes < 64 || bytes > 16384) {
    memcpy(out, from, bytes);
    return;
  }
  for (size_t at = 0; at + 64 < bytes; at += 64) {
    __builtin_prefetch(later + at + 64);
    memcpy(out + at, from + at, 64);
  }
  __builtin_prefetch(later + bytes - 1);
  memcpy(out + bytes - 64, from + bytes - 64, 64);
}

// How many rows on that later one is.
inline size_t rows_ahead(size_t bytes) { return bytes > 2048 ? 1 : bytes < 128 ? 32 : 4096 / bytes; }

}  // namespace bl
