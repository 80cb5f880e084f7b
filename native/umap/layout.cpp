#include <algorithm>
#include <cstring>

#include "cpu.h"
#include "hash.h"
#include "umap.h"

namespace bl {
namespace {

// Runs of points move in waves. Those of one wave all see the same picture, so they can be computed in any order.
constexpr size_t kWaves = 8;
constexpr size_t kRun = 16;
constexpr size_t kRunsPerTask = 32;
constexpr size_t kNegatives = 32;
constexpr float kLargestPush = 4;

template <class To, class From>
BL_INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// x ** exponent for positive x, to about 1 %, and between 2 ** -60 and 2 ** 60. Unlike std::pow it is vectorised, and
// is the same on every machine.
BL_INLINE float rough_power(float x, float exponent) {
  const int32_t bits = bits_as<int32_t>(x);
  const float mantissa = bits_as<float>((bits & 0x7fffff) | 0x3f800000);
  const float log2 = float((bits >> 23) - 127) + ((-0.34484843f * mantissa + 2.02466578f) * mantissa - 1.67487759f);
  const float biased = exponent * log2 + 1024;  // positive, so that the conversion rounds down
  const int32_t whole = int32_t(biased);
  const float part = biased - float(whole);
  return bits_as<float>((std::clamp(whole - 1024, -60, 60) + 127) << 23) * (1 + part * (0.6565f + 0.3435f * part));
}

// Clamping through the bits, since compilers vectorise that and not the comparison of floats.
BL_INLINE float limited(float push) {
  const uint32_t bits = bits_as<uint32_t>(push);
  return bits_as<float>((bits & 0x80000000) | std::min(bits & 0x7fffffff, bits_as<uint32_t>(kLargestPush)));
}

struct Sweep {
  const Layout& layout;
  float repulsion, rate;
  uint64_t key;
  float* moved;
};

// Adds to `pushes` the repulsion on a run of points, which are in `own`; both are laid out axis by axis. The run shares
// its random points, so that it is pushed as one vector.
BL_INLINE void repel(const Sweep& sweep, size_t first, size_t dims, const float* __restrict own,
                     float* __restrict pushes) {
  const float a = sweep.layout.a, b = sweep.layout.b;
  for (size_t k = 0; k < kNegatives; ++k) {
    const uint64_t bits = scramble(sweep.key + first * kNegatives + k);
    const float* other = sweep.layout.points + ((bits >> 32) * sweep.layout.count >> 32) * dims;
    float sizes[kRun];
    std::fill_n(sizes, kRun, 1e-3f);
    for (size_t axis = 0; axis < dims; ++axis) {
      const float *row = own + axis * kRun, at = other[axis];
#pragma GCC unroll 1  // unrolled, these loops are not vectorised
      for (size_t i = 0; i < kRun; ++i) sizes[i] += (row[i] - at) * (row[i] - at);
    }
#pragma GCC unroll 1
    for (size_t i = 0; i < kRun; ++i) sizes[i] = 2 * b / (sizes[i] * (1 + a * rough_power(sizes[i], b)));
    for (size_t axis = 0; axis < dims; ++axis) {
      const float *row = own + axis * kRun, at = other[axis];
#pragma GCC unroll 1
      for (size_t i = 0; i < kRun; ++i) pushes[axis * kRun + i] += limited((row[i] - at) * sizes[i]);
    }
  }
}

// Moves a run of points. Each loop does one thing to all of the run's edges, which keeps the CPU far busier than taking
// an edge from start to end. Dims is 0 where only `layout` knows it.
template <size_t Dims>
BL_INLINE void move(const Sweep& sweep, size_t first, size_t last, std::vector<float>& scratch) {
  const Layout layout = sweep.layout;
  const size_t dims = Dims ? Dims : layout.dims, base = layout.starts[first], edges = layout.starts[last] - base;
  if (const size_t size = (dims + 1) * edges + 2 * dims * kRun; scratch.size() < size) scratch.resize(size);
  float* __restrict own = scratch.data();
  float* __restrict pushes = own + dims * kRun;
  float* __restrict sizes = pushes + dims * kRun;
  float* __restrict gaps = sizes + edges;
  const float *weights = layout.weights + base, a = layout.a, b = layout.b;

  std::fill_n(own, dims * kRun, 0.0f);
  std::fill_n(pushes, dims * kRun, 0.0f);
  for (size_t point = first; point < last; ++point) {
    for (size_t axis = 0; axis < dims; ++axis) own[axis * kRun + point - first] = layout.points[point * dims + axis];
    for (int64_t edge = layout.starts[point]; edge < layout.starts[point + 1]; ++edge) {
      const float* other = layout.points + layout.neighbors[edge] * dims;
      for (size_t axis = 0; axis < dims; ++axis) {
        gaps[axis * edges + edge - base] = layout.points[point * dims + axis] - other[axis];
      }
    }
  }
  repel(sweep, first, dims, own, pushes);

  std::fill_n(sizes, edges, 1e-9f);
  for (const float* gap = gaps; gap < gaps + dims * edges; gap += edges) {
    for (size_t edge = 0; edge < edges; ++edge) sizes[edge] += gap[edge] * gap[edge];
  }
  for (size_t edge = 0; edge < edges; ++edge) {
    const float odds = a * rough_power(sizes[edge], b);
    sizes[edge] = 2 * b * weights[edge] * odds / (sizes[edge] * (1 + odds));
  }

  constexpr size_t kAxes = Dims ? Dims : 1;  // summed at once
  for (size_t point = first; point < last; ++point) {
    for (size_t axis = 0; axis < dims; axis += kAxes) {
      float pull[kAxes] = {}, degree = 1e-6f;
      for (size_t edge = layout.starts[point] - base; edge < layout.starts[point + 1] - base; ++edge) {
        degree += weights[edge];
        for (size_t i = 0; i < kAxes; ++i) pull[i] += sizes[edge] * gaps[(axis + i) * edges + edge];
      }
      for (size_t i = 0, at = point * dims + axis; i < kAxes; ++i, ++at) {
        const float push = pushes[(axis + i) * kRun + point - first];
        sweep.moved[at] = layout.points[at] + sweep.rate * (sweep.repulsion / kNegatives * push - pull[i] / degree);
      }
    }
  }
}

BL_INLINE void move_run(const Sweep& sweep, size_t first, std::vector<float>& scratch) {
  const size_t last = std::min(first + kRun, sweep.layout.count);
  sweep.layout.dims == 2 ? move<2>(sweep, first, last, scratch) : move<0>(sweep, first, last, scratch);
}

BL_AVX2 void move_run_avx2(const Sweep& sweep, size_t first, std::vector<float>& scratch) {
  move_run(sweep, first, scratch);
}

}  // namespace

void sweep(const Layout& layout, float repulsion, float rate, uint64_t key, Team& team) {
  constexpr size_t kStride = kWaves * kRun, kSpan = kRunsPerTask * kStride;
  std::vector<float> moved(layout.count * layout.dims);
  const Sweep sweep{layout, repulsion, rate, key, moved.data()};
  for (size_t offset = 0; offset < kStride; offset += kRun) {
    team.run((layout.count + kSpan - 1) / kSpan, [&](size_t task) {
      std::vector<float> scratch;
      for (size_t first = task * kSpan + offset; first < std::min((task + 1) * kSpan, layout.count); first += kStride) {
        has_avx2() ? move_run_avx2(sweep, first, scratch) : move_run(sweep, first, scratch);
      }
    });
    for (size_t first = offset; first < layout.count; first += kStride) {
      const size_t at = first * layout.dims;
      std::copy_n(&moved[at], std::min(kRun, layout.count - first) * layout.dims, layout.points + at);
    }
  }
}

}  // namespace bl
