// Rounds as FFmpeg's converter for x86 does, so that the pixels are those that other video readers give.
#include <algorithm>

#include "cpu.h"
#include "media.h"

namespace bl::media {

namespace {

constexpr size_t kRun = 512;  // pixels, few enough for the first cache

BL_INLINE int16_t scaled(int16_t level, int16_t factor) { return int16_t(int16_t(level * 8) * factor >> 16); }

BL_INLINE uint8_t to_byte(int16_t level) { return uint8_t(std::min<int16_t>(std::max<int16_t>(level, 0), 255)); }

BL_INLINE void convert(Plane y, Plane u, Plane v, const Colours colours, size_t height, size_t width, uint8_t* out,
                       size_t stride) {
  int16_t red[kRun], green[kRun], blue[kRun];
  for (size_t top = 0; top < height; top += 2) {
    for (size_t left = 0; left < width; left += kRun) {
      const size_t count = std::min(kRun, width - left);
      const uint8_t *us = u.data + top / 2 * u.stride + left / 2, *vs = v.data + top / 2 * v.stride + left / 2;
      for (size_t i = 0; i < count / 2; ++i) {
        const int16_t cb = int16_t(us[i] - 128), cr = int16_t(vs[i] - 128);
        red[2 * i] = red[2 * i + 1] = scaled(cr, colours.red_v);
        green[2 * i] = green[2 * i + 1] = int16_t(scaled(cb, colours.green_u) + scaled(cr, colours.green_v));
        blue[2 * i] = blue[2 * i + 1] = scaled(cb, colours.blue_u);
      }
      for (size_t row = top; row < std::min(top + 2, height); ++row) {
        const uint8_t* __restrict ys = y.data + row * y.stride + left;
        uint8_t* __restrict rgb = out + row * stride + 3 * left;
        for (size_t i = 0; i < count; ++i) {
          const int16_t luma = scaled(int16_t(ys[i] - colours.black), colours.luma);
          rgb[3 * i] = to_byte(int16_t(luma + red[i]));
          rgb[3 * i + 1] = to_byte(int16_t(luma + green[i]));
          rgb[3 * i + 2] = to_byte(int16_t(luma + blue[i]));
        }
      }
    }
  }
}

BL_AVX2 void convert_wide(Plane y, Plane u, Plane v, Colours colours, size_t height, size_t width, uint8_t* out,
                          size_t stride) {
  convert(y, u, v, colours, height, width, out, stride);
}

}  // namespace

void yuv_to_rgb(Plane y, Plane u, Plane v, Colours colours, size_t height, size_t width, uint8_t* out, size_t stride) {
  if (has_avx2()) return convert_wide(y, u, v, colours, height, width, out, stride);
  convert(y, u, v, colours, height, width, out, stride);
}

}  // namespace bl::media
