// Drawing in proportion to weights, with replacement and without.
#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "elementary.h"
#include "hash.h"
#include "sampling.h"

namespace bl {
namespace {

// An exponential variate over the weight, as a float with 12 bits of exponent and no sign, so no weight overflows it.
uint64_t finishing_time(double weight, uint64_t key, uint64_t index) {
  if (!(weight > 0)) return UINT64_MAX;
  int exponent;
  const double fraction = std::frexp(weight, &exponent);
  const double uniform = (double(mix(key, index) >> 12) + 0.5) * 0x1p-52;
  return bits_of(-portable_log(uniform) / fraction) + (uint64_t(1024 - exponent) << 52);
}

uint64_t index_mask(size_t count) { return UINT64_MAX >> __builtin_clzll(count | 1); }

// A guide cuts [0, 1) into a power of two of equal cells, and has an entry for each edge.
size_t cells_of(Reals sums, size_t guide_size) {
  const size_t cells = guide_size - 1;
  if (!sums.size || guide_size < 2 || (cells & (cells - 1))) throw std::invalid_argument("bad size of sums or guide");
  return cells;
}

}  // namespace

void exponentiate(Span<double> values) {
  for (size_t i = 0; i < values.size; ++i) values[i] = portable_exp(values[i]);
}

void build_guide(Reals sums, Span<int64_t> guide) {
  const size_t cells = cells_of(sums, guide.size), last = sums.size - 1;
  const double total = sums[last], width = 1.0 / double(cells);
  size_t index = 0;
  for (size_t edge = 0; edge <= cells; ++edge) {
    const double point = double(edge) * width * total;
    while (index < last && sums[index] <= point) ++index;
    guide[edge] = int64_t(index);
  }
}

// The first index whose running sum exceeds a uniform point below the total. The guide only narrows the search.
// Both tables are far larger than the caches, so each step is taken for a block while the next one's memory arrives.
void draw(Reals sums, Integers guide, Integers positions, uint64_t key, Span<int64_t> out) {
  constexpr size_t kBlock = 128;
  const size_t cells = cells_of(sums, guide.size);
  const double total = sums[sums.size - 1];
  for (size_t first = 0; first < positions.size; first += kBlock) {
    const size_t count = std::min(kBlock, positions.size - first);
    double points[kBlock];
    const int64_t* edges[kBlock];
    for (size_t i = 0; i < count; ++i) {
      const uint64_t hash = mix(key, uint64_t(positions[first + i]));
      points[i] = unit(hash) * total;
      edges[i] = &guide[below(hash, cells)];
      __builtin_prefetch(edges[i]);
    }
    for (size_t i = 0; i < count; ++i) {
      const int64_t low = edges[i][0], high = edges[i][1];
      if (low < 0 || high < low || size_t(high) >= sums.size) throw std::invalid_argument("the guide is of other sums");
      __builtin_prefetch(&sums[low]);
      __builtin_prefetch(&sums[high]);
    }
    for (size_t i = 0; i < count; ++i) {
      int64_t low = edges[i][0], left = edges[i][1] - low + 1;
      for (; left > 8; left -= left / 2) low += sums[low + left / 2 - 1] <= points[i] ? left / 2 : 0;
      int64_t found = low;
      for (int64_t step = 0; step < 7; ++step) found += sums[low + std::min(step, left - 1)] <= points[i];
      out[first + i] = found;
    }
  }
}

// Drawing without replacement is ordering by finishing time (Efraimidis and Spirakis). An entry is the time's high
// bits with the index below them: entries are distinct, so every way of sorting them gives the same result.
void start_race(Reals weights, uint64_t key, Span<uint64_t> entries) {
  const uint64_t mask = index_mask(weights.size);
  for (size_t i = 0; i < weights.size; ++i) entries[i] = (finishing_time(weights[i], key, i) & ~mask) | i;
}

// Turns sorted entries into indices, and settles by the whole time what the high bits left tied.
void finish_race(Reals weights, uint64_t key, Span<uint64_t> entries) {
  const uint64_t mask = index_mask(weights.size);
  std::vector<std::pair<uint64_t, uint64_t>> tied;
  for (size_t first = 0, end; first < entries.size; first = end) {
    for (end = first + 1; end < entries.size && (entries[end] ^ entries[first]) <= mask;) ++end;
    if (end == first + 1) {
      entries[first] &= mask;
      continue;
    }
    tied.clear();
    for (size_t i = first; i < end; ++i) {
      const uint64_t index = entries[i] & mask;
      if (index >= weights.size) throw std::invalid_argument("the entries are of other weights");
      tied.emplace_back(finishing_time(weights[index], key, index), index);
    }
    std::sort(tied.begin(), tied.end());
    for (size_t i = first; i < end; ++i) entries[i] = tied[i - first].second;
  }
}

}  // namespace bl
