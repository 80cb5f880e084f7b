#include "filter.h"

#include <cmath>

namespace bl::image {

namespace {

double triangle(double x) { return std::max(1 - std::abs(x), 0.0); }

// Keys' cubic with a = -0.5.
double cubic(double x) {
  x = std::abs(x);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

}  // namespace

void Filter::build(const Axis& axis, bool bicubic, bool reversed) {
  const int size = axis.size;
  const double scale = double(axis.length) / double(axis.resized), stretch = std::max(scale, 1.0);
  const double reach = axis.length == axis.resized ? 0.5 : (bicubic ? 2 : 1) * stretch;
  const int padded = ceil_div(size, 4) * 4;
  auto center_of = [&](int i) { return (double(axis.offset + (reversed ? size - 1 - i : i)) + 0.5) * scale; };

  starts.assign(padded, 0);
  counts.assign(padded, 0);
  int low = int(axis.length), high = 0, most = 0;
  for (int i = 0; i < size; ++i) {
    double center = center_of(i);
    int begin = int(std::max(center - reach + 0.5, 0.0));
    int end = int(std::min(center + reach + 0.5, double(axis.length)));
    starts[i] = begin, counts[i] = end - begin;
    low = std::min(low, begin), high = std::max(high, end), most = std::max(most, end - begin);
  }
  span = {int(axis.start) + low, int(axis.start) + high};
  taps = ceil_div(most, 4) * 4;
  // No weight reaches 2 / stretch, even at an edge, so these many bits fit an int16_t. 22 keep the sums in an int32_t.
  shift = std::min(14 + std::ilogb(stretch), 22);

  weights_.assign(size_t(padded) * taps, 0);
  sums_.resize(taps);
  const double shrink = 1 / stretch;
  for (int i = 0; i < size; ++i) {
    double first = starts[i] + 0.5 - center_of(i), total = 0;
    for (int t = 0; t < counts[i]; ++t) {
      double x = (first + t) * shrink;
      sums_[t] = total += bicubic ? cubic(x) : triangle(x);
    }
    // Rounding the running sum makes the weights add up to exactly one, however many they are.
    const double unit = (1 << shift) / total;
    for (int t = 0, before = 0; t < counts[i]; ++t) {
      int sum = int(sums_[t] * unit + 0.5 + (1 << 23)) - (1 << 23);
      weights_[size_t(i) * taps + t] = int16_t(sum - before);
      before = sum;
    }
    starts[i] -= low;
  }
}

}  // namespace bl::image
