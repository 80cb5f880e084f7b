// MixUp's blend of a batch with itself, in one pass.
#include "kernels.h"

namespace bl::image {

namespace {

template <typename Item>
BL_INLINE void mix_two(const Item* own, const Item* other, size_t size, float share, Item* __restrict out) {
  for (size_t i = 0; i < size; ++i) {
    const float value = float(other[i]) * (1 - share) + float(own[i]) * share;
    if constexpr (std::is_integral_v<Item>) out[i] = truncated(value + 0.5f);
    else out[i] = value;
  }
}

template <typename Item>
void mix_all(const Item* in, size_t rows, size_t size, float share, Item* out, bool wide) {
  for (size_t row = 0; row < rows; ++row) {
    vectorised<mix_two<Item>>(wide, in + row * size, in + (row + rows - 1) % rows * size, size, share, out + row * size);
  }
}

}  // namespace

void mix_rows(const float* in, size_t rows, size_t size, float share, float* out, bool wide) {
  mix_all(in, rows, size, share, out, wide);
}

void mix_rows(const uint8_t* in, size_t rows, size_t size, float share, uint8_t* out, bool wide) {
  mix_all(in, rows, size, share, out, wide);
}

}  // namespace bl::image
