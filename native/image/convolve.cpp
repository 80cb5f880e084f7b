// Gaussian blur and sharpness.
#include <cmath>

#include "kernels.h"

namespace bl::image {

namespace {

constexpr int kFraction = 7;  // bits, so that the sum of two levels still fits 16

// One side of a kernel, from its middle outwards, in units of 2**-16. The middle is halved, since it is taken twice.
// Returns the number of weights, without those at the end that round to nothing.
int half_kernel(int size, double sigma, std::vector<double>& exact, uint16_t* weights) {
  exact.resize(size / 2 + 1);
  double total = 0, sum = 0;
  for (int k = 0; k <= size / 2; ++k) total += exact[k] = k ? std::exp(-0.5 * (k / sigma) * (k / sigma)) : 0.5;
  int count = 0;
  // Rounding the running sum makes the weights add up to exactly one.
  for (int before = 0; before < 32768 && count <= size / 2; ++count) {
    const int rounded = int((sum += exact[count]) / total * 1024 + 0.5) * 32;
    weights[count] = uint16_t(rounded - before);
    before = rounded;
  }
  return count;
}

BL_INLINE uint16_t scaled(uint16_t value, uint16_t weight) { return uint16_t(uint32_t(value) * weight >> 16); }

BL_INLINE void add_rows(const uint8_t* a, const uint8_t* b, uint16_t weight, size_t count, uint16_t* __restrict sums) {
  for (size_t i = 0; i < count; ++i) sums[i] += scaled(uint16_t((a[i] + b[i]) << kFraction), weight);
}

BL_INLINE void add_columns(const uint16_t* a, const uint16_t* b, uint16_t weight, size_t count,
                           uint16_t* __restrict sums) {
  for (size_t i = 0; i < count; ++i) sums[i] += scaled(uint16_t(a[i] + b[i]), weight);
}

struct Kernel {
  const uint16_t* weights;
  int count;
};

// `line` has room for the mirrored columns on both sides.
BL_INLINE void blur_plane(const uint8_t* in, int height, int width, Kernel down, Kernel across, uint16_t* line,
                          uint16_t* sums, uint8_t* __restrict out) {
  const size_t count = (size_t(width) + 31) / 32 * 32;
  for (int y = 0; y < height; ++y) {
    std::fill_n(line, count, 0);
    for (int k = 0; k < down.count; ++k) {
      const size_t above = reflect(y - k, height), below = reflect(y + k, height);
      add_rows(in + above * width, in + below * width, down.weights[k], count, line);
    }
    for (int k = 1; k < across.count; ++k) {
      line[-k] = line[reflect(-k, width)];
      line[width - 1 + k] = line[reflect(width - 1 + k, width)];
    }
    // Each product loses half a unit on average.
    std::fill_n(sums, count, uint16_t((1 << kFraction) / 2 + std::min(down.count + across.count, 126) / 2));
    for (int k = 0; k < across.count; ++k) add_columns(line - k, line + k, across.weights[k], count, sums);
    for (size_t i = 0; i < count; ++i) out[size_t(y) * width + i] = uint8_t(sums[i] >> kFraction);
  }
}

// Every pixel but those of the first and last row, as one line.
BL_INLINE void sharpen_plane(const uint8_t* in, size_t width, size_t count, float weight, uint8_t* __restrict out) {
  const uint8_t *above = in - width, *below = in + width;
  for (size_t i = 1; i + 1 < count; ++i) {
    const uint16_t sum = uint16_t(above[i - 1] + above[i] + above[i + 1] + in[i - 1] + 5 * in[i] + in[i + 1] +
                                  below[i - 1] + below[i] + below[i + 1] + 6);
    out[i] = truncated(float(in[i]) + float(uint16_t(sum / 13) - in[i]) * weight);
  }
}

}  // namespace

void blur(const Planes& in, int width, int height, double sigma, const Planes& out, Scratch& scratch) {
  const size_t reach = width / 2 + 1, padded = size_t(in.width) + kSlack;
  uint16_t* sums = scratch.words.zeroed(2 * padded + 3 * reach + height / 2 + 1);
  uint16_t *line = sums + padded + reach, *across = line + padded + reach, *down = across + reach;
  const Kernel x{across, half_kernel(width, sigma, scratch.weights, across)};
  const Kernel y{down, half_kernel(height, sigma, scratch.weights, down)};
  for (int c = 0; c < in.channels; ++c) {
    vectorised<blur_plane>(scratch.wide, in.plane(c), in.height, in.width, y, x, line, sums, out.plane(c));
  }
}

void sharpen(const Planes& in, float factor, const Planes& out, Scratch& scratch) {
  const size_t width = in.width;
  for (int c = 0; c < in.channels; ++c) {
    std::memcpy(out.plane(c), in.plane(c), in.area());
    if (in.height < 3) continue;
    vectorised<sharpen_plane>(scratch.wide, in.line(c, 1), width, in.area() - 2 * width, 1 - factor, out.line(c, 1));
    for (int y = 1; y < in.height - 1; ++y) {  // the border stays as it was
      out.line(c, y)[0] = in.line(c, y)[0];
      out.line(c, y)[width - 1] = in.line(c, y)[width - 1];
    }
  }
}

}  // namespace bl::image
