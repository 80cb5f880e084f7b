// The weights of an antialiased resize along one axis, placed as Pillow places them.
#pragma once

#include <vector>

#include "common.h"

namespace bl::image {

// The source pixels from `start`, `length` of them, are resized to `resized`. The output is a window on that result
// of `size` pixels from `offset`, and may be flipped.
struct Axis {
  int64_t start, length, resized, offset;
  int size;
  bool flipped;
};

// Output i is the sum of weights(i)[t] * source[span.begin + starts[i] + t] over t < counts[i], over 2**shift.
struct Filter {
  void build(const Axis& axis, bool bicubic, bool reversed);
  const int16_t* weights(int i) const { return weights_.data() + size_t(i) * taps; }

  Span span;  // the source pixels that are used
  int taps;   // the largest count, rounded up to a multiple of 4; weights past a count are 0
  int shift;
  std::vector<int> starts, counts;  // with empty outputs added up to a multiple of 4

 private:
  std::vector<int16_t> weights_;
  std::vector<double> sums_;
};

}  // namespace bl::image
