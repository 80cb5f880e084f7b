#include <algorithm>
#include <cmath>

#include "cpu.h"
#include "umap.h"

namespace bl {
namespace {

constexpr size_t kQueriesPerTask = 64;
constexpr size_t kLanes = 32;

template <bool Squared>
BL_INLINE float total(const float* x, const float* y, size_t width) {
  const auto term = [](float gap) { return Squared ? gap * gap : std::fabs(gap); };
  float sums[kLanes] = {}, result = 0;
  size_t i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += term(x[i + lane] - y[i + lane]);
  }
  for (float part : sums) result += part;
  for (; i < width; ++i) result += term(x[i] - y[i]);
  return result;
}

BL_INLINE float distance(const float* x, const float* y, size_t width, float p) {
  if (p == 2) return std::sqrt(total<true>(x, y, width));
  if (p == 1) return total<false>(x, y, width);
  float largest = 0, result = 0;
  for (size_t i = 0; i < width; ++i) largest = std::max(largest, std::fabs(x[i] - y[i]));
  if (std::isinf(p) || largest == 0) return largest;
  // Relative to the largest difference, no power overflows.
  for (size_t i = 0; i < width; ++i) result += std::pow(std::fabs(x[i] - y[i]) / largest, p);
  return largest * std::pow(result, 1 / p);
}

BL_INLINE void compare_some(const Comparison& job, size_t begin, size_t end) {
  for (size_t at = begin * job.each; at < end * job.each; ++at) {
    const uint64_t row = uint64_t(job.candidates[at]) - uint64_t(job.first);
    if (row >= job.rows) continue;
    job.out[at] = distance(job.queries + at / job.each * job.width, job.block + row * job.width, job.width, job.p);
  }
}

BL_AVX2 void compare_avx2(const Comparison& job, size_t begin, size_t end) { compare_some(job, begin, end); }

}  // namespace

void compare(const Comparison& job, Team& team) {
  team.run((job.count + kQueriesPerTask - 1) / kQueriesPerTask, [&](size_t task) {
    const size_t begin = task * kQueriesPerTask, end = std::min(job.count, begin + kQueriesPerTask);
    has_avx2() ? compare_avx2(job, begin, end) : compare_some(job, begin, end);
  });
}

}  // namespace bl
