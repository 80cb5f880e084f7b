// Rotation and shear. The source is first framed with the fill, so that no pixel needs a test of its own.
#include "kernels.h"

namespace bl::image {

namespace {

constexpr int kFrame = 2;
constexpr int kOne = 256;  // positions have 8 fractional bits

// One of a source pixel's coordinates. It is rounded at the same points as in PyTorch, because a quarter turn or a shear
// of 0.2 puts whole rows exactly between two pixels, and the rounding then picks the nearest.
struct Coordinate {
  Coordinate(const double* m, const Planes& image, int side)
      : half(float(side) / 2),
        across(float(m[0]) / half),
        down(float(m[1]) / half),
        shift(float((m[0] * image.width + m[1] * image.height - side) / 2 + m[2]) / half) {}

  // x and y are from the output's middle. In the result a pixel's middle is a whole number.
  BL_INLINE float at(float x, double y) const { return (float(double(x * across) + y * down) + shift + 1) * half - 0.5f; }

  float half, across, down, shift;
};

struct Line {
  Coordinate column, row;
  float x;  // of the first pixel
  double y;
  int width, height;  // of the framed source
};

// For each output pixel, the place of the source pixel that is nearest, or else at or before it, and how far past that
// it lies.
template <bool kNearest>
BL_INLINE void locate(Line line, int count, int32_t* __restrict places, uint16_t* __restrict rights,
                      uint16_t* __restrict downs) {
  constexpr float kWhole = kNearest ? 3 << 22 : 0;  // a sum with it has no fraction left
  for (int i = 0; i < count; ++i) {
    const float x = line.column.at(line.x + float(i), line.y) + kWhole - (kWhole - kFrame);
    const float y = line.row.at(line.x + float(i), line.y) + kWhole - (kWhole - kFrame);
    const int column = int(x), row = int(y);
    places[i] = std::clamp(row, 0, line.height - 2) * line.width + std::clamp(column, 0, line.width - 2);
    if (kNearest) continue;
    rights[i] = uint16_t(std::max(int((x - float(column)) * kOne), 0));
    downs[i] = uint16_t(std::max(int((y - float(row)) * kOne), 0));
  }
}

// `upper` and `lower` hold two neighbours each.
BL_INLINE void interpolate(const uint8_t* upper, const uint8_t* lower, const uint16_t* rights, const uint16_t* downs,
                           int count, uint8_t* __restrict out) {
  for (int i = 0; i < count; ++i) {
    const uint16_t right = rights[i], left = uint16_t(kOne - right);
    const uint16_t a = uint16_t(upper[2 * i] * left + upper[2 * i + 1] * right);
    const uint16_t b = uint16_t(lower[2 * i] * left + lower[2 * i + 1] * right);
    out[i] = uint8_t((a * uint32_t(kOne - downs[i]) + b * uint32_t(downs[i]) + kOne * kOne / 2) >> 16);
  }
}

}  // namespace

void warp(const Planes& in, const double* m, bool bilinear, const Fill& fill, const Planes& out, Scratch& scratch) {
  const int count = out.width, width = in.width + 2 * kFrame, height = in.height + 2 * kFrame;
  if (int64_t(width) * height > INT32_MAX) throw std::invalid_argument("the image is too large to rotate or shear");
  const Planes framed(scratch.bytes, height, width, in.channels);
  pad(in, -kFrame, -kFrame, Border::kConstant, fill, framed, scratch);
  int32_t* places = scratch.places.uninitialised(count);
  uint16_t *rights = scratch.words.uninitialised(4 * size_t(count)), *downs = rights + count;
  auto *upper = reinterpret_cast<uint8_t*>(downs + count), *lower = upper + 2 * count;

  Line line{{m, in, in.width}, {m + 3, in, in.height}, float(1 - in.width) / 2, (1 - in.height) / 2.0, width, height};
  for (int y = 0; y < out.height; ++y, ++line.y) {
    if (bilinear) vectorised<locate<false>>(scratch.wide, line, count, places, rights, downs);
    else vectorised<locate<true>>(scratch.wide, line, count, places, rights, downs);
    for (int c = 0; c < in.channels; ++c) {
      const uint8_t* source = framed.plane(c);
      uint8_t* __restrict target = out.line(c, y);
      if (!bilinear) {
        for (int i = 0; i < count; ++i) target[i] = source[places[i]];
        continue;
      }
      for (int i = 0; i < count; ++i) {
        const uint8_t* pixel = source + places[i];
        std::memcpy(upper + 2 * i, pixel, 2);
        std::memcpy(lower + 2 * i, pixel + width, 2);
      }
      vectorised<interpolate>(scratch.wide, upper, lower, rights, downs, count, target);
    }
  }
}

}  // namespace bl::image
