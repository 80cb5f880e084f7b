// From a JPEG's planes to rows of RGBX, with libjpeg-turbo's upsampling and rounding.
#include "jpeg.h"

namespace bl::image {

namespace {

struct Upsampling {
  const Plane& plane;
  const Component& component;
  int h, v;  // pixels to a sample
  Span x;
  uint16_t* blend;
};

// Pixels x of row y of a subsampled component. They are written in `out`, but may start at its second byte.
BL_INLINE const uint8_t* upsample(const Upsampling& job, int y, uint8_t* __restrict out) {
  const auto& [plane, component, h, v, x, scratch] = job;
  const int origin = plane.columns.begin * 8;
  const uint8_t* near = plane.line(y / v);
  if (h > 2 || v > 2 || (h == 2 && component.width <= 2)) {
    for (int i = 0; i < x.size(); ++i) out[i] = near[(x.begin + i) / h - origin];
    return out;
  }

  // Along a doubled axis a pixel is 3/4 of the nearest sample and 1/4 of the next nearest.
  const uint8_t* far = v == 1 ? near : plane.line(std::clamp(y / 2 + (y % 2 ? 1 : -1), 0, component.height - 1));
  if (h == 1) {
    const int first = x.begin - origin, count = x.size(), half = 1 + y % 2;
    for (int i = 0; i < count; ++i) out[i] = uint8_t((3 * near[first + i] + far[first + i] + half) >> 2);
    return out;
  }
  const int first = x.begin / 2 - origin, count = ceil_div(x.end, 2) - x.begin / 2;
  const int before = std::max(first - 1, 0), after = std::min(first + count, component.width - 1 - origin);
  uint16_t* __restrict blend = scratch;
  blend[0] = uint16_t(3 * near[before] + far[before]);
  for (int i = 0; i < count; ++i) blend[i + 1] = uint16_t(3 * near[first + i] + far[first + i]);
  blend[count + 1] = uint16_t(3 * near[after] + far[after]);
  const uint16_t left = v == 1 ? 4 : 8, right = v == 1 ? 8 : 7;
  for (int i = 0; i < count; ++i) {
    out[2 * i] = uint8_t(uint16_t(3 * blend[i + 1] + blend[i] + left) >> 4);
    out[2 * i + 1] = uint8_t(uint16_t(3 * blend[i + 1] + blend[i + 2] + right) >> 4);
  }
  return out + x.begin % 2;
}

const uint8_t* upsample_portable(const Upsampling& job, int y, uint8_t* out) { return upsample(job, y, out); }

void from_ycbcr(const uint8_t* const* in, int count, uint8_t* __restrict out) {
  const uint8_t *luma = in[0], *blue = in[1], *red = in[2];
  for (int i = 0; i < count; ++i) {
    int y = luma[i], cb = blue[i] - 128, cr = red[i] - 128;
    out[4 * i] = to_byte(y + ((91881 * cr + 32768) >> 16));
    out[4 * i + 1] = to_byte(y + ((-22554 * cb - 46802 * cr + 32768) >> 16));
    out[4 * i + 2] = to_byte(y + ((116130 * cb + 32768) >> 16));
    out[4 * i + 3] = 0;
  }
}

void interleave(const uint8_t* red, const uint8_t* green, const uint8_t* blue, int count, uint8_t* __restrict out) {
  for (int i = 0; i < count; ++i) {
    out[4 * i] = red[i], out[4 * i + 1] = green[i], out[4 * i + 2] = blue[i], out[4 * i + 3] = 0;
  }
}

// Pillow's CMYK to RGB, in place. Adobe stores inks inverted; `flip` is 255 where `pixels` still are.
void remove_ink(const uint8_t* white, int flip, int count, uint8_t* pixels) {
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < 3; ++c) {
      int product = (pixels[4 * i + c] ^ flip) * white[i] + 128;
      pixels[4 * i + c] = uint8_t(white[i] - (((product >> 8) + product) >> 8));
    }
  }
}

#ifdef BL_WIDE
BL_WIDE const uint8_t* upsample_wide(const Upsampling& job, int y, uint8_t* out) { return upsample(job, y, out); }
#endif

// Below, each factor is split into a whole part and a 16-bit fraction that rounds alike for all 256 inputs.
#if defined(__x86_64__)

BL_WIDE BL_INLINE __m256i widen(const uint8_t* bytes) {
  return _mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
}

BL_WIDE BL_INLINE __m256i green_part(__m256i cb_cr) {
  __m256i sum = _mm256_madd_epi16(cb_cr, _mm256_set1_epi32((65536 - 46802) << 16 | uint16_t(-22554)));
  return _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(32768)), 16);
}

BL_WIDE void from_ycbcr_wide(const uint8_t* const* in, int count, uint8_t* out) {
  const uint8_t *luma = in[0], *blue = in[1], *red = in[2];
  const __m256i middle = _mm256_set1_epi16(128);
  for (int i = 0; i < count; i += 16) {
    __m256i y = widen(luma + i);
    __m256i cb = _mm256_sub_epi16(widen(blue + i), middle), cr = _mm256_sub_epi16(widen(red + i), middle);
    __m256i r = _mm256_add_epi16(_mm256_add_epi16(y, cr), _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13173)));
    __m256i b = _mm256_add_epi16(_mm256_add_epi16(y, _mm256_add_epi16(cb, cb)),
                                 _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(-7471)));
    __m256i g =
        _mm256_packs_epi32(green_part(_mm256_unpacklo_epi16(cb, cr)), green_part(_mm256_unpackhi_epi16(cb, cr)));
    g = _mm256_add_epi16(_mm256_sub_epi16(y, cr), g);

    __m256i rb = _mm256_packus_epi16(r, b), gx = _mm256_packus_epi16(g, _mm256_setzero_si256());
    __m256i rg = _mm256_unpacklo_epi8(rb, gx), bx = _mm256_unpackhi_epi8(rb, gx);
    __m256i low = _mm256_unpacklo_epi16(rg, bx), high = _mm256_unpackhi_epi16(rg, bx);
    auto* pixels = reinterpret_cast<__m256i*>(out + 4 * i);
    _mm256_storeu_si256(pixels, _mm256_permute2x128_si256(low, high, 0x20));
    _mm256_storeu_si256(pixels + 1, _mm256_permute2x128_si256(low, high, 0x31));
  }
}

#elif defined(__aarch64__)

BL_INLINE int16x8_t widen(const uint8_t* bytes, uint8_t zero) {
  return vreinterpretq_s16_u16(vsubl_u8(vld1_u8(bytes), vdup_n_u8(zero)));
}

BL_INLINE int16x4_t green_part(int16x4_t cb, int16x4_t cr) {
  return vrshrn_n_s32(vmlal_n_s16(vmull_n_s16(cb, -22554), cr, 65536 - 46802), 16);
}

void from_ycbcr_wide(const uint8_t* const* in, int count, uint8_t* out) {
  const uint8_t *luma = in[0], *blue = in[1], *red = in[2];
  for (int i = 0; i < count; i += 8) {
    int16x8_t y = widen(luma + i, 0), cb = widen(blue + i, 128), cr = widen(red + i, 128);
    int16x8_t g = vcombine_s16(green_part(vget_low_s16(cb), vget_low_s16(cr)),
                               green_part(vget_high_s16(cb), vget_high_s16(cr)));
    uint8x8x4_t pixels = {{vqmovun_s16(y + cr + vqrdmulhq_n_s16(cr, 13173)), vqmovun_s16(y - cr + g),
                           vqmovun_s16(y + cb + cb + vqrdmulhq_n_s16(cb, -7471)), vdup_n_u8(0)}};
    vst4_u8(out + 4 * i, pixels);
  }
}

#endif

}  // namespace

const uint8_t* Jpeg::read(int y, uint8_t* rgbx) {
  const int count = x_.size();
  const uint8_t* in[4] = {};
  for (int c = 0; c < frame_.count; ++c) {
    const Component& component = frame_.components[c];
    const Plane& plane = planes_[c];
    if (component.h == frame_.h && component.v == frame_.v) {
      in[c] = plane.line(y) + (x_.begin - plane.columns.begin * 8);
    } else {
      Upsampling job{plane, component, frame_.h / component.h, frame_.v / component.v, x_, blend_.data()};
      in[c] = BL_PICK(wide_, upsample_wide, upsample_portable)(job, y, lines_.data() + c * (count + kSlack));
    }
  }

  const Colors colors = frame_.colors;
  if (colors == Colors::kGrey) {
    interleave(in[0], in[0], in[0], count, rgbx);
  } else if (colors == Colors::kRgb || colors == Colors::kCmyk) {
    interleave(in[0], in[1], in[2], count, rgbx);
  } else {
    BL_PICK(wide_, from_ycbcr_wide, from_ycbcr)(in, count, rgbx);
  }
  if (frame_.count == 4) remove_ink(in[3], colors == Colors::kCmyk ? 255 : 0, count, rgbx);
  return rgbx;
}

}  // namespace bl::image
