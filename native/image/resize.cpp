#include "resize.h"

namespace bl::image {

namespace {

// Resizes two rows of RGBX to RGB. It writes all the filter's outputs, its padding too, and up to 4 bytes more.
void across(const Filter& filter, const uint8_t* const* in, uint8_t* const* out) {
  for (int row = 0; row < 2; ++row) {
    for (size_t i = 0; i < filter.starts.size(); ++i) {
      const uint8_t* pixels = in[row] + 4 * size_t(filter.starts[i]);
      const int16_t* weights = filter.weights(int(i));
      int half = 1 << (filter.shift - 1), sums[4] = {half, half, half, half};
      for (int t = 0; t < filter.counts[i]; ++t) {
        for (int c = 0; c < 4; ++c) sums[c] += weights[t] * pixels[4 * t + c];
      }
      for (int c = 0; c < 3; ++c) out[row][3 * i + c] = to_byte(sums[c] >> filter.shift);
    }
  }
}

// The weighted sum of an even number of rows, which have kSlack bytes to spare. It writes exactly `size` bytes.
void down(const uint8_t* const* rows, const int16_t* weights, int count, int shift, int size, uint8_t* __restrict out) {
  for (int at = 0; at < size; at += kSlack) {
    int sums[kSlack];
    std::fill_n(sums, kSlack, 1 << (shift - 1));
    for (int t = 0; t < count; ++t) {
      for (int i = 0; i < kSlack; ++i) sums[i] += weights[t] * int16_t(rows[t][at + i]);
    }
    for (int i = 0; i < std::min(kSlack, size - at); ++i) out[at + i] = to_byte(sums[i] >> shift);
  }
}

BL_INLINE void separate(const uint8_t* rgb, int count, uint8_t* __restrict red, uint8_t* __restrict green,
                        uint8_t* __restrict blue) {
  for (int i = 0; i < count; ++i) red[i] = rgb[3 * i], green[i] = rgb[3 * i + 1], blue[i] = rgb[3 * i + 2];
}

#if defined(__x86_64__)

BL_WIDE BL_INLINE __m256i two_weights(const int16_t* weights) {
  int32_t both;
  std::memcpy(&both, weights, 4);
  return _mm256_set1_epi32(both);
}

// One row in each half of the registers. kTaps is the filter's, or 0 to look that up.
template <int kTaps>
BL_WIDE BL_INLINE void across_with(const Filter& filter, const uint8_t* const* in, uint8_t* const* out) {
  const __m256i first_two =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, -1, -1, -1, -1));
  const __m256i last_two =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, -1, -1, -1, -1));
  const __m256i drop_x =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const __m256i half = _mm256_set1_epi32(1 << (filter.shift - 1)), shift = _mm256_set1_epi32(filter.shift);
  const size_t taps = kTaps ? kTaps : filter.taps, count = filter.starts.size();
  const int* starts = filter.starts.data();
  const int16_t* weights = filter.weights(0);
  const uint8_t *upper = in[0], *lower = in[1];
  uint8_t *upper_out = out[0], *lower_out = out[1];

  for (size_t i = 0; i < count; i += 4, weights += 4 * taps) {
    __m256i sums[4] = {half, half, half, half};
    for (size_t t = 0; t < taps; t += 4) {
      for (size_t j = 0; j < 4; ++j) {
        size_t at = 4 * (starts[i + j] + t);
        __m256i pixels = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(lower + at),
                                             reinterpret_cast<const __m128i*>(upper + at));
        const int16_t* four = weights + j * taps + t;
        __m256i a = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, first_two), two_weights(four));
        __m256i b = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, last_two), two_weights(four + 2));
        sums[j] = _mm256_add_epi32(sums[j], _mm256_add_epi32(a, b));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_srav_epi32(sum, shift);
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(lower_out + 3 * i), reinterpret_cast<__m128i*>(upper_out + 3 * i),
                         _mm256_shuffle_epi8(bytes, drop_x));
  }
}

BL_WIDE void across_wide(const Filter& filter, const uint8_t* const* in, uint8_t* const* out) {
  filter.taps == 4 ? across_with<4>(filter, in, out) : across_with<0>(filter, in, out);
}

BL_WIDE void down_wide(const uint8_t* const* rows, const int16_t* weights, int count, int shift, int size,
                       uint8_t* out) {
  if (size < 32) return down(rows, weights, count, shift, size, out);
  const __m256i half = _mm256_set1_epi32(1 << (shift - 1)), shifts = _mm256_set1_epi32(shift);
  const __m256i zero = _mm256_setzero_si256();
  for (int next = 0; next < size; next += 32) {
    const int at = std::min(next, size - 32);  // the last round overlaps the one before
    __m256i sums[4] = {half, half, half, half};
    for (int t = 0; t < count; t += 2) {
      __m256i a = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[t] + at));
      __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows[t + 1] + at));
      __m256i both = two_weights(weights + t), pairs[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
      for (int j = 0; j < 2; ++j) {
        sums[2 * j] = _mm256_add_epi32(sums[2 * j], _mm256_madd_epi16(_mm256_unpacklo_epi8(pairs[j], zero), both));
        sums[2 * j + 1] =
            _mm256_add_epi32(sums[2 * j + 1], _mm256_madd_epi16(_mm256_unpackhi_epi8(pairs[j], zero), both));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_srav_epi32(sum, shifts);
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + at), bytes);
  }
}

#elif defined(__aarch64__)

BL_INLINE int16x8_t widen(uint8x8_t bytes) { return vreinterpretq_s16_u16(vmovl_u8(bytes)); }

BL_INLINE uint8x16_t narrow(const int32x4_t (&sums)[4], int32x4_t left_shift) {
  int16x8_t low = vqmovn_high_s32(vqmovn_s32(vshlq_s32(sums[0], left_shift)), vshlq_s32(sums[1], left_shift));
  int16x8_t high = vqmovn_high_s32(vqmovn_s32(vshlq_s32(sums[2], left_shift)), vshlq_s32(sums[3], left_shift));
  return vqmovun_high_s16(vqmovun_s16(low), high);
}

void across_wide(const Filter& filter, const uint8_t* const* in, uint8_t* const* out) {
  const uint8x16_t drop_x = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0};
  const int32x4_t half = vdupq_n_s32(1 << (filter.shift - 1)), shift = vdupq_n_s32(-filter.shift);
  const size_t taps = filter.taps, count = filter.starts.size();
  const int* starts = filter.starts.data();
  for (int row = 0; row < 2; ++row) {
    const int16_t* weights = filter.weights(0);
    const uint8_t* source = in[row];
    uint8_t* target = out[row];
    for (size_t i = 0; i < count; i += 4, weights += 4 * taps) {
      int32x4_t sums[4] = {half, half, half, half};
      for (size_t t = 0; t < taps; t += 4) {
        for (size_t j = 0; j < 4; ++j) {
          uint8x16_t pixels = vld1q_u8(source + 4 * (starts[i + j] + t));
          int16x8_t a = widen(vget_low_u8(pixels)), b = widen(vget_high_u8(pixels));
          int16x4_t four = vld1_s16(weights + j * taps + t);
          sums[j] = vmlal_high_lane_s16(vmlal_lane_s16(sums[j], vget_low_s16(a), four, 0), a, four, 1);
          sums[j] = vmlal_high_lane_s16(vmlal_lane_s16(sums[j], vget_low_s16(b), four, 2), b, four, 3);
        }
      }
      vst1q_u8(target + 3 * i, vqtbl1q_u8(narrow(sums, shift), drop_x));
    }
  }
}

void down_wide(const uint8_t* const* rows, const int16_t* weights, int count, int shift, int size, uint8_t* out) {
  if (size < 16) return down(rows, weights, count, shift, size, out);
  const int32x4_t half = vdupq_n_s32(1 << (shift - 1)), shifts = vdupq_n_s32(-shift);
  for (int next = 0; next < size; next += 16) {
    const int at = std::min(next, size - 16);  // the last round overlaps the one before
    int32x4_t sums[4] = {half, half, half, half};
    for (int t = 0; t < count; ++t) {
      uint8x16_t bytes = vld1q_u8(rows[t] + at);
      int16x8_t values[2] = {widen(vget_low_u8(bytes)), widen(vget_high_u8(bytes))};
      for (int j = 0; j < 2; ++j) {
        sums[2 * j] = vmlal_n_s16(sums[2 * j], vget_low_s16(values[j]), weights[t]);
        sums[2 * j + 1] = vmlal_high_n_s16(sums[2 * j + 1], values[j], weights[t]);
      }
    }
    vst1q_u8(out + at, narrow(sums, shifts));
  }
}

#endif

}  // namespace

void Resizer::plan(const Axis& y, const Axis& x, bool bicubic) {
  x_.build(x, bicubic, x.flipped);
  y_.build(y, bicubic, false);
  upside_down_ = y.flipped;
  watch_.lap(kResize);
}

// Source rows are resized across, two at a time, into a ring that holds just what the next output row needs.
void Resizer::run(Rows& source, const Pixels& out) {
  const int width = out.width, size = 3 * width;
  const size_t in_stride = 4 * (size_t(x_.span.size()) + x_.taps + kSlack), ring_stride = size + kSlack;
  int slots = 2;
  while (slots < y_.taps + 2) slots *= 2;
  uint8_t* room[2] = {source_.zeroed(2 * in_stride), source_.data() + in_stride};
  uint8_t* ring = ring_.zeroed(slots * ring_stride);
  uint8_t* line = line_.uninitialised(size);
  const uint8_t** window = window_.uninitialised(y_.taps);
  auto slot = [&](int row) { return ring + (row & (slots - 1)) * ring_stride; };

  for (int y = 0, ready = 0; y < out.height; ++y) {
    for (; ready < y_.starts[y] + y_.counts[y]; ready += 2) {
      watch_.lap(kResize);
      const uint8_t* in[2] = {source.read(y_.span.begin + ready, room[0]), room[1]};
      if (ready + 1 < y_.span.size()) in[1] = source.read(y_.span.begin + ready + 1, room[1]);
      watch_.lap(kColor);
      uint8_t* resized[2] = {slot(ready), slot(ready + 1)};
      BL_PICK(wide_, across_wide, across)(x_, in, resized);
    }
    const int count = ceil_div(y_.counts[y], 2) * 2;
    for (int t = 0; t < count; ++t) window[t] = slot(y_.starts[y] + t);
    const int row = upside_down_ ? out.height - 1 - y : y;
    const bool planar = out.column == 1;
    BL_PICK(wide_, down_wide, down)(window, y_.weights(y), count, y_.shift, size, planar ? line : out.line(0, row));
    if (planar) vectorised<separate>(wide_, line, width, out.line(0, row), out.line(1, row), out.line(2, row));
  }
  watch_.lap(kResize);
}

}  // namespace bl::image
