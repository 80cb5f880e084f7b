// exp and log from +, -, * and / alone. Those of libm and NumPy differ in the last bit between CPUs and versions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace bl {

constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

inline uint64_t bits_of(double value) {
  uint64_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline double from_bits(uint64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// For x <= 0. It gives 0 in place of subnormal numbers, which some programs tell the CPU to flush.
inline double portable_exp(double x) {
  if (!(x > -700)) return 0;
  const int64_t twos = int64_t(x * 0x1.71547652b82fep0 - 0.5);
  const double rest = (x - double(twos) * kLn2High) - double(twos) * kLn2Low;
  double sum = 1;
#pragma GCC unroll 13
  for (int term = 13; term > 0; --term) sum = 1 + sum * (rest * (1.0 / term));
  return sum * from_bits(uint64_t(twos + 1023) << 52);
}

// For positive, normal x.
inline double portable_log(double x) {
  constexpr uint64_t kRootHalf = 0x3fe6a09e667f3bcdULL;
  const int64_t twos = int64_t(bits_of(x) - kRootHalf) >> 52;
  const double near_one = from_bits(bits_of(x) - (uint64_t(twos) << 52));
  const double ratio = (near_one - 1) / (near_one + 1), square = ratio * ratio;
  double sum = 0;
#pragma GCC unroll 10
  for (int term = 19; term > 0; term -= 2) sum = sum * square + 1.0 / term;
  return double(twos) * kLn2High + (2 * ratio * sum + double(twos) * kLn2Low);
}

}  // namespace bl
