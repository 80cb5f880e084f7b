// PNG's row filters, for pixels of one byte or less (PNG specification, section 9).
#include "kernels.h"

namespace bl::image {

namespace {

int paeth(int left, int up, int corner) {
  const int to_left = std::abs(up - corner), to_up = std::abs(left - corner);
  const int to_corner = std::abs(left + up - 2 * corner);
  return to_left <= to_up && to_left <= to_corner ? left : to_up <= to_corner ? up : corner;
}

template <typename Predict>
void add(const uint8_t* in, const uint8_t* above, size_t size, uint8_t* __restrict out, Predict predict) {
  uint8_t left = 0, corner = 0;
  for (size_t i = 0; i < size; ++i) {
    out[i] = left = uint8_t(in[i] + predict(left, above[i], corner));
    corner = above[i];
  }
}

}  // namespace

bool unfilter(const uint8_t* in, size_t rows, size_t size, uint8_t* out) {
  const std::vector<uint8_t> zeros(size);
  for (const uint8_t* above = zeros.data(); rows--; in += size, above = out, out += size) {
    switch (*in++) {
      case 0: std::memcpy(out, in, size); break;
      case 1: add(in, above, size, out, [](int left, int, int) { return left; }); break;
      case 2: add(in, above, size, out, [](int, int up, int) { return up; }); break;
      case 3: add(in, above, size, out, [](int left, int up, int) { return (left + up) / 2; }); break;
      case 4: add(in, above, size, out, [](int left, int up, int corner) { return paeth(left, up, corner); }); break;
      default: return false;
    }
  }
  return true;
}

}  // namespace bl::image
