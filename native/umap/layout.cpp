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
constexpr size_t kNegatives = 16;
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

// Moves a run of points. Each loop does one thing to all of the run's pairs, the edges and then the random
// ones, which keeps the CPU far busier than taking a pair from start to end. Dims is 0 where only `layout` knows it.
template <size_t Dims>
BL_INLINE void move(const Sweep& sweep, size_t first, size_t last, std::vector<float>& scratch) {
  const Layout layout = sweep.layout;
  const size_t dims = Dims ? Dims : layout.dims, base = layout.starts[first];
  const size_t edges = layout.starts[last] - base, pairs = edges + (last - first) * kNegatives;
  if (scratch.size() < (dims + 1) * pairs) scratch.resize((dims + 1) * pairs);
  float* __restrict sizes = scratch.data();
  float* __restrict gaps = sizes + pairs;
  const float *weights = layout.weights + base, a = layout.a, b = layout.b;

  for (size_t point = first; point < last; ++point) {
    const auto measure = [&](size_t pair, size_t other) {
      for (size_t axis = 0; axis < dims; ++axis) {
        gaps[axis * pairs + pair] = layout.points[point * dims + axis] - layout.points[other * dims + axis];
      }
    };
    for (int64_t edge = layout.starts[point]; edge < layout.starts[point + 1]; ++edge) {
      measure(edge - base, layout.neighbors[edge]);
    }
    for (size_t k = 0, pair = edges + (point - first) * kNegatives; k < kNegatives; k += 2) {
      const uint64_t bits = scramble(sweep.key + point * kNegatives + k);
      measure(pair + k, (bits >> 32) * layout.count >> 32);
      measure(pair + k + 1, (bits & 0xffffffff) * layout.count >> 32);
    }
  }

  std::fill_n(sizes, edges, 1e-9f);
  std::fill(sizes + edges, sizes + pairs, 1e-3f);
  for (const float* gap = gaps; gap < gaps + dims * pairs; gap += pairs) {
    for (size_t pair = 0; pair < pairs; ++pair) sizes[pair] += gap[pair] * gap[pair];
  }
  for (size_t pair = 0; pair < edges; ++pair) {
    const float odds = a * rough_power(sizes[pair], b);
    sizes[pair] = 2 * b * weights[pair] * odds / (sizes[pair] * (1 + odds));
  }
  for (size_t pair = edges; pair < pairs; ++pair) {
    sizes[pair] = 2 * b / (sizes[pair] * (1 + a * rough_power(sizes[pair], b)));
  }
  for (float* gap = gaps; gap < gaps + dims * pairs; gap += pairs) {
    for (size_t pair = edges; pair < pairs; ++pair) gap[pair] = limited(gap[pair] * sizes[pair]);
  }

  constexpr size_t kAxes = Dims ? Dims : 1;  // summed at once
  for (size_t point = first; point < last; ++point) {
    for (size_t axis = 0; axis < dims; axis += kAxes) {
      const float* gap = gaps + axis * pairs;
      float pull[kAxes] = {}, push[kAxes] = {}, degree = 1e-6f;
      for (size_t pair = layout.starts[point] - base; pair < layout.starts[point + 1] - base; ++pair) {
        degree += weights[pair];
        for (size_t i = 0; i < kAxes; ++i) pull[i] += sizes[pair] * gap[i * pairs + pair];
      }
      for (size_t k = 0; k < kNegatives; ++k) {
        for (size_t i = 0; i < kAxes; ++i) push[i] += gap[i * pairs + edges + (point - first) * kNegatives + k];
      }
      for (size_t i = 0, at = point * dims + axis; i < kAxes; ++i, ++at) {
        sweep.moved[at] = layout.points[at] + sweep.rate * (sweep.repulsion / kNegatives * push[i] - pull[i] / degree);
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
