// Images in memory, and the two builds of a loop over them.
#pragma once

#include "common.h"

namespace bl::image {

// A mask of 8-byte values is an image of 8 channels.
constexpr int kMostChannels = 8;

// Memory of any layout. The distances are in bytes.
struct Pixels {
  uint8_t* data;
  int height, width, channels;
  ptrdiff_t row, column, channel;

  uint8_t* line(int c, int y) const { return data + c * channel + y * row; }
  size_t area() const { return size_t(height) * width; }
};

// Pixels with each channel in one piece, and at least kSlack more bytes after it. The kernels work on these.
struct Planes : Pixels {
  Planes() = default;
  Planes(Buffer<uint8_t>& memory, int height, int width, int channels) {
    const size_t size = (size_t(height) * width + 2 * kSlack) / kSlack * kSlack;
    Pixels::operator=({memory.uninitialised(size * channels), height, width, channels, width, 1, ptrdiff_t(size)});
  }
  uint8_t* plane(int c) const { return data + c * channel; }
};

// A value for each channel, for where there is no source pixel.
using Fill = std::array<uint8_t, kMostChannels>;

// Position i of an axis that is continued by mirroring at its outermost pixels.
inline int reflect(int64_t i, int length) {
  if (0 <= i && i < length) return int(i);
  const int64_t period = std::max(2 * length - 2, 1), place = (i % period + period) % period;
  return int(place < length ? place : period - place);
}

#if defined(__x86_64__)
template <auto kLoop, typename... Arguments>
BL_WIDE auto widened(Arguments... arguments) {
  return kLoop(arguments...);
}
#endif

// Runs a BL_INLINE loop as the compiler vectorises it for AVX2, or else for the baseline. Being one source, both give
// the same bytes.
template <auto kLoop, typename... Arguments>
auto vectorised([[maybe_unused]] bool wide, Arguments... arguments) {
#if defined(__x86_64__)
  if (wide) return widened<kLoop>(arguments...);
#endif
  return kLoop(arguments...);
}

}  // namespace bl::image
