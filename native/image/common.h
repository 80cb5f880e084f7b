// What the decoder, the resizer and the kernels share.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "cpu.h"

// A function marked BL_WIDE may be called only where has_wide(). It gives the same bytes as its portable twin.
#if defined(__x86_64__)
#include <immintrin.h>
#define BL_WIDE __attribute__((target("avx2,bmi,bmi2,popcnt")))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define BL_WIDE
#endif

#ifdef BL_WIDE
#define BL_PICK(wide, fast, portable) ((wide) ? (fast) : (portable))
#else
#define BL_PICK(wide, fast, portable) ((void)(wide), (portable))
#endif

namespace bl::image {

inline bool has_wide() {
#if defined(__x86_64__)
  return has_avx2() && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
         __builtin_cpu_supports("popcnt");
#else
  return true;
#endif
}

// The file breaks the format. The message completes "the JPEG is damaged: ".
struct Damaged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The indices begin <= i < end.
struct Span {
  int begin = 0, end = 0;
  int size() const { return end - begin; }
  bool has(int i) const { return begin <= i && i < end; }
};

// Vector loops may read and write this many elements past the end of a row, so every row buffer has them to spare.
constexpr int kSlack = 64;

// Keeps every product of a side and a small factor within an int.
constexpr int kLongestSide = 1 << 24;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

BL_INLINE uint8_t to_byte(int value) { return uint8_t(std::clamp(value, 0, 255)); }

// Scratch memory that only grows, and whose contents do not survive a call of either method.
template <typename T>
class Buffer {
 public:
  T* uninitialised(size_t count) {
    if (count > capacity_) {
      items_.reset(new T[count]);
      capacity_ = count;
    }
    return items_.get();
  }
  T* zeroed(size_t count) { return std::fill_n(uninitialised(count), count, T{}) - count; }
  T* data() const { return items_.get(); }

 private:
  std::unique_ptr<T[]> items_;
  size_t capacity_ = 0;
};

enum Stage { kTables, kEntropy, kIdct, kColor, kResize, kMove, kConvolve, kTint, kStore, kStages };

// Splits the time between the stages, for the benchmark. When off it never reads the clock.
class Stopwatch {
  using Clock = std::chrono::steady_clock;

 public:
  explicit Stopwatch(bool on = false) : on_(on), last_(on ? Clock::now() : Clock::time_point()) {}
  // Charges the time since the last lap to `stage`.
  void lap(Stage stage) {
    if (!on_) return;
    auto now = Clock::now();
    seconds[stage] += std::chrono::duration<double>(now - last_).count();
    last_ = now;
  }
  std::array<double, kStages> seconds{};

 private:
  bool on_;
  Clock::time_point last_;
};

}  // namespace bl::image
