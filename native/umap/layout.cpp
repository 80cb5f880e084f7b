#include <algorithm>

#include "hash.h"
#include "lanes.h"
#include "parallel.h"
#include "umap.h"

namespace bl {
namespace {

// Points move in waves: those of one wave all see the same picture, so they can be computed in any order.
constexpr size_t kWaves = 8;
constexpr size_t kPointsPerTask = 512;
constexpr int kNegatives = 2 * kLanes;
constexpr float kLargestPush = 4;

struct Wave {
  const Layout& layout;
  size_t number;
  float repulsion, rate;
  uint64_t key;
  float* moved;
};

// Dims is the number of dimensions, or 0 where it is known only at run time.
template <size_t Dims>
struct Point {
  const float *all, *own;
  size_t any_dims;

  BL_INLINE size_t dims() const { return Dims ? Dims : any_dims; }

  BL_INLINE Floats gaps(const int32_t* others, size_t axis) const {
    const auto at = [&](int lane) { return all[size_t(others[lane]) * dims() + axis]; };
    return own[axis] - Floats{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
  }

  BL_INLINE Floats squared_distances(const int32_t* others) const {
    Floats total = {};
    for (size_t axis = 0; axis < dims(); ++axis) {
      const Floats gap = gaps(others, axis);
      total += gap * gap;
    }
    return total;
  }
};

template <size_t Dims>
BL_INLINE void move(const Wave& wave, size_t slot) {
  const Layout& layout = wave.layout;
  const size_t index = slot * kWaves + wave.number, dims = Dims ? Dims : layout.dims;
  const Point<Dims> point{layout.points, layout.points + index * dims, dims};
  const float a = layout.a, b = layout.b;
  float fixed[Dims ? Dims : 1];
  float* force = Dims ? fixed : wave.moved + slot * dims;
  std::fill_n(force, dims, 0.0f);

  Floats degree = {};
  const int64_t end = layout.starts[index + 1], edges = layout.starts[layout.count];
  for (int64_t edge = layout.starts[index]; edge < end; edge += kLanes) {
    // The lanes past this point's last edge read the next point's, and get no weight.
    const int32_t* others = layout.neighbors + edge;
    const float* strengths = layout.weights + edge;
    int32_t last_others[kLanes] = {};
    float last_strengths[kLanes] = {};
    if (edge + kLanes > edges) {
      std::copy_n(others, edges - edge, last_others);
      std::copy_n(strengths, edges - edge, last_strengths);
      others = last_others, strengths = last_strengths;
    }
    const Floats weight = Floats(Ints(load(strengths)) & (Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(end - edge)));
    const Floats squared = point.squared_distances(others) + 1e-9f, odds = a * rough_power(squared, b);
    const Floats pull = weight * odds / (squared * (1.0f + odds));
    for (size_t axis = 0; axis < dims; ++axis) force[axis] -= sum(pull * point.gaps(others, axis));
    degree += weight;
  }
  for (size_t axis = 0; axis < dims; ++axis) force[axis] *= 2 * b / std::max(sum(degree), 1e-6f);

  int32_t strangers[kNegatives];
  for (int k = 0; k < kNegatives; k += 2) {
    const uint64_t bits = scramble(wave.key + index * kNegatives + k);
    strangers[k] = int32_t((bits >> 32) * layout.count >> 32);
    strangers[k + 1] = int32_t((bits & 0xffffffff) * layout.count >> 32);
  }
  for (const int32_t* others = strangers; others < strangers + kNegatives; others += kLanes) {
    const Floats squared = point.squared_distances(others) + 1e-3f;
    const Floats push = 2 * b / (squared * (1.0f + a * rough_power(squared, b)));
    for (size_t axis = 0; axis < dims; ++axis) {
      const Floats pushes = clamp(push * point.gaps(others, axis), -kLargestPush, kLargestPush);
      force[axis] += wave.repulsion / kNegatives * sum(pushes);
    }
  }
  for (size_t axis = 0; axis < dims; ++axis) wave.moved[slot * dims + axis] = point.own[axis] + wave.rate * force[axis];
}

BL_INLINE void move_some(const Wave& wave, size_t begin, size_t end) {
  for (size_t slot = begin; slot < end; ++slot) wave.layout.dims == 2 ? move<2>(wave, slot) : move<0>(wave, slot);
}

BL_AVX2 void move_avx2(const Wave& wave, size_t begin, size_t end) { move_some(wave, begin, end); }

}  // namespace

void sweep(const Layout& layout, float repulsion, float rate, uint64_t key, size_t threads) {
  std::vector<float> moved((layout.count / kWaves + 1) * layout.dims);
  for (size_t number = 0; number < std::min(kWaves, layout.count); ++number) {
    const Wave wave{layout, number, repulsion, rate, key, moved.data()};
    const size_t slots = (layout.count - number + kWaves - 1) / kWaves;
    parallel_for((slots + kPointsPerTask - 1) / kPointsPerTask, threads, [&](size_t task) {
      const size_t begin = task * kPointsPerTask, end = std::min(slots, begin + kPointsPerTask);
      has_avx2() ? move_avx2(wave, begin, end) : move_some(wave, begin, end);
    });
    for (size_t slot = 0; slot < slots; ++slot) {
      for (size_t axis = 0; axis < layout.dims; ++axis) {
        layout.points[(slot * kWaves + number) * layout.dims + axis] = moved[slot * layout.dims + axis];
      }
    }
  }
}

}  // namespace bl
