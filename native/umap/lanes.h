// Eight floats at a time, with the same result on every CPU.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu.h"

// These functions are always inlined, so no vector crosses a call.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace bl {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

BL_INLINE Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

BL_INLINE float sum(const Floats& x) { return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7])); }

BL_INLINE Floats magnitude(const Floats& x) { return Floats(Ints(x) & 0x7fffffff); }

BL_INLINE Floats clamp(const Floats& x, float least, float most) {
  const Ints below = x < least, above = x > most;
  return Floats((Ints(x) & ~(below | above)) | (Ints(Floats{} + least) & below) | (Ints(Floats{} + most) & above));
}

// x ** exponent for positive x, to about 1 %, and between 2 ** -60 and 2 ** 60.
BL_INLINE Floats rough_power(const Floats& x, float exponent) {
  const Floats mantissa = Floats((Ints(x) & 0x7fffff) | 0x3f800000);
  const Floats log2 = __builtin_convertvector((Ints(x) >> 23) - 127, Floats) +
                      ((-0.34484843f * mantissa + 2.02466578f) * mantissa - 1.67487759f);
  const Floats biased = clamp(exponent * log2, -60, 60) + 127.0f;
  const Ints whole = __builtin_convertvector(biased, Ints);
  const Floats part = biased - __builtin_convertvector(whole, Floats);
  return Floats(whole << 23) * (1.0f + part * (0.6565f + 0.3435f * part));
}

}  // namespace bl
