// The changes of colour that need all three channels of a pixel.
#include <cmath>

#include "kernels.h"

namespace bl::image {

namespace {

BL_INLINE int grey(uint8_t red, uint8_t green, uint8_t blue) {
  return int(float(red) * 0.2989f + float(green) * 0.587f + float(blue) * 0.114f);
}

BL_INLINE void saturate_all(uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue, size_t count,
                            float factor) {
  for (size_t i = 0; i < count; ++i) {
    const float rest = float(grey(red[i], green[i], blue[i])) * (1 - factor);
    red[i] = truncated(float(red[i]) * factor + rest);
    green[i] = truncated(float(green[i]) * factor + rest);
    blue[i] = truncated(float(blue[i]) * factor + rest);
  }
}

BL_INLINE uint32_t sum_grey(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t count) {
  uint32_t sum = 0;
  for (size_t i = 0; i < count; ++i) sum += grey(red[i], green[i], blue[i]);
  return sum;
}

// A hue is kept as a multiple of the pixel's chroma, in sixteenths of a level, so that there is nothing to divide:
// the circle is six chromas round. `turn` is the share of it to add, in units of 2**-16.
BL_INLINE void turn_all(uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue, size_t count,
                        uint16_t turn) {
  for (size_t i = 0; i < count; ++i) {
    const int16_t r = int16_t(red[i] * 16), g = int16_t(green[i] * 16), b = int16_t(blue[i] * 16);
    const int16_t most = std::max(std::max(r, g), b), chroma = int16_t(most - std::min(std::min(r, g), b));
    const int16_t circle = int16_t(6 * chroma);
    // From -circle up to circle, into the circle.
    auto wrapped = [circle](int16_t hue) __attribute__((always_inline)) { return int16_t(hue + (circle & hue >> 15)); };
    const int16_t from_red = int16_t(g - b), from_green = int16_t(2 * chroma + b - r);
    int16_t hue = int16_t(4 * chroma + r - g);
    hue = most == g ? from_green : hue;
    hue = most == r ? from_red : hue;
    hue = wrapped(int16_t(wrapped(hue) - circle + int16_t(uint32_t(uint16_t(circle)) * turn >> 16)));
    auto level = [&](int sixths) __attribute__((always_inline)) {
      const int16_t place = wrapped(int16_t(hue - sixths * chroma));
      const int16_t drop = std::min(std::min(place, int16_t(4 * chroma - place)), chroma);
      const int16_t value = int16_t(most - std::max(drop, int16_t(0)));
      return uint8_t(int16_t(value + (value >> 8)) >> 4);  // torchvision multiplies by 255.999, and cuts
    };
    red[i] = level(1), green[i] = level(3), blue[i] = level(5);
  }
}

}  // namespace

void saturate(const Planes& image, float factor, bool wide) {
  vectorised<saturate_all>(wide, image.plane(0), image.plane(1), image.plane(2), image.area(), factor);
}

void turn_hue(const Planes& image, double turns, bool wide) {
  const uint16_t turn = uint16_t(std::lround(turns * 65536));
  vectorised<turn_all>(wide, image.plane(0), image.plane(1), image.plane(2), image.area(), turn);
}

float mean_grey(const Planes& image, bool wide) {
  constexpr size_t kPiece = 1 << 20;  // whose sum fits 32 bits
  uint64_t sum = 0;
  for (size_t at = 0; at < image.area(); at += kPiece) {
    const uint8_t* first = image.plane(0) + at;
    const size_t count = std::min(kPiece, image.area() - at);
    if (image.channels == 3) {
      sum += vectorised<sum_grey>(wide, first, image.plane(1) + at, image.plane(2) + at, count);
    } else {
      for (size_t i = 0; i < count; ++i) sum += first[i];
    }
  }
  return float(double(sum) / double(image.area()));
}

}  // namespace bl::image
