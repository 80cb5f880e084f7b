#include "idct.h"

namespace bl::image {

namespace {

// Cosines with 13 fractional bits. Output i is even[i] + odd[i], and output 7 - i is even[i] - odd[i].
constexpr int16_t kEven[4][4] = {  // of frequencies 0, 4, 2, 6
    {8192, 8192, 10703, 4433}, {8192, -8192, 4433, -10704}, {8192, -8192, -4433, 10704}, {8192, 8192, -10703, -4433}};
constexpr int16_t kOdd[4][4] = {  // of frequencies 1, 3, 5, 7
    {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436}, {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363}};
constexpr int kFirstShift = 11, kSecondShift = 18;

// Transforms 8 lanes at once: `in` is by slot, `out` by position. Sums wrap around, as in the vector code.
template <int kShift>
BL_INLINE void pass(const int16_t (&in)[8][8], int32_t (&out)[8][8]) {
  for (int i = 0; i < 4; ++i) {
    for (int lane = 0; lane < 8; ++lane) {
      uint32_t even = 1 << (kShift - 1), odd = 0;
      for (int j = 0; j < 4; ++j) {
        even += uint32_t(kEven[i][j] * in[j][lane]);
        odd += uint32_t(kOdd[i][j] * in[4 + j][lane]);
      }
      out[i][lane] = int32_t(even + odd) >> kShift;
      out[7 - i][lane] = int32_t(even - odd) >> kShift;
    }
  }
}

void transform(Block* blocks, int count, const Block& steps, uint8_t* out, ptrdiff_t stride) {
  for (Block* block = blocks; block < blocks + count; ++block, out += 8) {
    int16_t in[8][8];
    int32_t sums[8][8];
    for (int row = 0; row < 8; ++row) {
      for (int column = 0; column < 8; ++column) {
        int place = row / 2 * 16 + column * 2 + row % 2;
        in[row][column] = int16_t(block->at[place] * steps.at[place]);
      }
    }
    *block = {};
    pass<kFirstShift>(in, sums);
    for (int y = 0; y < 8; ++y) {
      for (int column = 0; column < 8; ++column) in[column][y] = int16_t(std::clamp(sums[y][column], -32768, 32767));
    }
    pass<kSecondShift>(in, sums);
    for (int y = 0; y < 8; ++y) {
      for (int x = 0; x < 8; ++x) out[y * stride + x] = to_byte(sums[x][y] + 128);
    }
  }
}

#if defined(__x86_64__)

BL_WIDE BL_INLINE __m256i dot(__m256i pairs, const int16_t* weights) {
  return _mm256_madd_epi16(pairs, _mm256_set1_epi32(int(uint16_t(weights[0]) | uint32_t(weights[1]) << 16)));
}

template <int kShift>
BL_WIDE BL_INLINE void pass_wide(const __m256i (&in)[4], __m256i (&out)[8]) {
  __m256i even[4];
  for (int i = 0; i < 2; ++i) {
    __m256i flat = _mm256_add_epi32(dot(in[0], kEven[i]), _mm256_set1_epi32(1 << (kShift - 1)));
    __m256i wave = dot(in[1], kEven[i] + 2);
    even[i] = _mm256_add_epi32(flat, wave);
    even[3 - i] = _mm256_sub_epi32(flat, wave);
  }
  for (int i = 0; i < 4; ++i) {
    __m256i odd = _mm256_add_epi32(dot(in[2], kOdd[i]), dot(in[3], kOdd[i] + 2));
    out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), kShift);
    out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), kShift);
  }
}

// Four columns of 8 sums to bytes: row y's four are the y-th 32 bits.
BL_WIDE BL_INLINE __m256i to_rows(const __m256i* columns) {
  const __m256i transpose =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(columns[0], columns[1]), _mm256_packs_epi32(columns[2], columns[3]));
  return _mm256_xor_si256(_mm256_shuffle_epi8(bytes, transpose), _mm256_set1_epi8(-128));
}

BL_WIDE BL_INLINE void store_two_rows(__m128i rows, uint8_t* out, ptrdiff_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

BL_WIDE void transform_wide(Block* blocks, int count, const Block& steps, uint8_t* out, ptrdiff_t stride) {
  for (Block* block = blocks; block < blocks + count; ++block, out += 8) {
    auto* coefficients = reinterpret_cast<__m256i*>(block->at);
    __m256i in[4], sums[8];
    for (int i = 0; i < 4; ++i) {
      in[i] = _mm256_mullo_epi16(coefficients[i], reinterpret_cast<const __m256i*>(steps.at)[i]);
      coefficients[i] = _mm256_setzero_si256();
    }
    pass_wide<kFirstShift>(in, sums);

    __m256 rows[4];
    for (int i = 0; i < 4; ++i) rows[i] = _mm256_castsi256_ps(_mm256_packs_epi32(sums[2 * i], sums[2 * i + 1]));
    __m256i top[2] = {_mm256_castps_si256(_mm256_shuffle_ps(rows[0], rows[1], 0x88)),
                      _mm256_castps_si256(_mm256_shuffle_ps(rows[0], rows[1], 0xDD))};
    __m256i bottom[2] = {_mm256_castps_si256(_mm256_shuffle_ps(rows[2], rows[3], 0x88)),
                         _mm256_castps_si256(_mm256_shuffle_ps(rows[2], rows[3], 0xDD))};
    for (int i = 0; i < 2; ++i) {
      in[i] = _mm256_permute2x128_si256(top[i], bottom[i], 0x20);
      in[2 + i] = _mm256_permute2x128_si256(top[i], bottom[i], 0x31);
    }
    pass_wide<kSecondShift>(in, sums);

    __m256i left = to_rows(sums), right = to_rows(sums + 4);
    __m256i rows0145 = _mm256_unpacklo_epi32(left, right), rows2367 = _mm256_unpackhi_epi32(left, right);
    store_two_rows(_mm256_castsi256_si128(rows0145), out, stride);
    store_two_rows(_mm256_castsi256_si128(rows2367), out + 2 * stride, stride);
    store_two_rows(_mm256_extracti128_si256(rows0145, 1), out + 4 * stride, stride);
    store_two_rows(_mm256_extracti128_si256(rows2367, 1), out + 6 * stride, stride);
  }
}

#elif defined(__aarch64__)

// Four lanes of `pass`, before the shift.
template <int kShift>
BL_INLINE void half_pass(const int16x4_t (&in)[8], int32x4_t (&out)[8]) {
  for (int i = 0; i < 4; ++i) {
    int32x4_t even = vdupq_n_s32(1 << (kShift - 1)), odd = vmull_n_s16(in[4], kOdd[i][0]);
    for (int j = 0; j < 4; ++j) even = vmlal_n_s16(even, in[j], kEven[i][j]);
    for (int j = 1; j < 4; ++j) odd = vmlal_n_s16(odd, in[4 + j], kOdd[i][j]);
    uint32x4_t a = vreinterpretq_u32_s32(even), b = vreinterpretq_u32_s32(odd);  // signed sums must not wrap
    out[i] = vreinterpretq_s32_u32(vaddq_u32(a, b));
    out[7 - i] = vreinterpretq_s32_u32(vsubq_u32(a, b));
  }
}

// A pass and a transposition, in place. It shifts by at most 16 bits, and leaves the rest to the caller.
template <int kShift>
BL_INLINE void pass_wide(int16x8_t (&lines)[8]) {
  constexpr int kNow = std::min(kShift, 16);
  int16x4_t low[8], high[8];
  int32x4_t low_sums[8], high_sums[8];
  for (int i = 0; i < 8; ++i) low[i] = vget_low_s16(lines[i]), high[i] = vget_high_s16(lines[i]);
  half_pass<kShift>(low, low_sums);
  half_pass<kShift>(high, high_sums);
  for (int i = 0; i < 8; ++i) lines[i] = vqshrn_high_n_s32(vqshrn_n_s32(low_sums[i], kNow), high_sums[i], kNow);
  for (int round = 0; round < 3; ++round) {
    int16x8x2_t zipped[4];
    for (int i = 0; i < 4; ++i) zipped[i] = vzipq_s16(lines[i], lines[i + 4]);
    for (int i = 0; i < 8; ++i) lines[i] = zipped[i / 2].val[i % 2];
  }
}

void transform_wide(Block* blocks, int count, const Block& steps, uint8_t* out, ptrdiff_t stride) {
  for (Block* block = blocks; block < blocks + count; ++block, out += 8) {
    int16x8_t lines[8];
    for (int i = 0; i < 4; ++i) {
      uint16x8x2_t values = vld2q_u16(reinterpret_cast<const uint16_t*>(block->at + 16 * i));
      uint16x8x2_t factors = vld2q_u16(reinterpret_cast<const uint16_t*>(steps.at + 16 * i));
      for (int j = 0; j < 2; ++j) lines[2 * i + j] = vreinterpretq_s16_u16(vmulq_u16(values.val[j], factors.val[j]));
    }
    *block = {};
    pass_wide<kFirstShift>(lines);
    pass_wide<kSecondShift>(lines);
    for (int y = 0; y < 8; ++y) {
      vst1_u8(out + y * stride, veor_u8(vreinterpret_u8_s8(vqshrn_n_s16(lines[y], kSecondShift - 16)), vdup_n_u8(128)));
    }
  }
}

#endif

}  // namespace

void inverse_dct(Block* blocks, int count, const Block& steps, uint8_t* out, ptrdiff_t stride, bool wide) {
  BL_PICK(wide, transform_wide, transform)(blocks, count, steps, out, stride);
}

}  // namespace bl::image
