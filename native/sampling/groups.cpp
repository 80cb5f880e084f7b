// Orders made of groups (shards, classes, parts): whose turn it is, and which member comes then.
#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "hash.h"
#include "permutation.h"
#include "sampling.h"

namespace bl {
namespace {

struct Division {
  uint64_t quotient, rest;
};

// a * b / c, for a quotient that fits.
Division scale(uint64_t a, uint64_t b, uint64_t c) {
  const unsigned __int128 product = static_cast<unsigned __int128>(a) * b;
  const uint64_t quotient = product >> 64 ? uint64_t(product / c) : uint64_t(product) / c;
  return {quotient, uint64_t(product) - quotient * c};
}

// Deals positions to two sides, of which the rarer is owed `share` in `total` (Chromy's sequential sampling). Every
// position is the rarer side's with exactly that probability, so no rank is favoured, and yet the side's count is
// never a whole turn away from what it is owed.
//
// On one line, position p covers [p * share, (p + 1) * share) and the rarer side's turn t covers [t * total,
// (t + 1) * total). A turn takes the position under a random point of its stretch. Its first position may lie partly
// under the turn before, which has the first claim.
class Fork {
 public:
  Fork(uint64_t share, uint64_t total, uint64_t key) : share_(share), total_(total), key_(key) {}

  // Whether the position is the rarer side's. It becomes the number of turns that its side had before.
  bool deal(uint64_t& position) const {
    auto [turn, into] = scale(position, share_, total_);
    uint64_t taken = position_of(turn);
    if (taken < position) {
      ++turn;
      if (into + share_ > total_) taken = position_of(turn);
    }
    const bool rare = taken == position;
    position = rare ? turn : position - turn;
    return rare;
  }

 private:
  struct Wish {
    uint64_t first, otherwise;
    bool wants_first;
  };

  Wish wish(uint64_t turn) const {
    const auto [first, before] = scale(turn, total_, share_);
    const uint64_t own = share_ - before, hash = mix(key_, turn);
    return {first, first + 1 + below(scramble(hash), total_ - own) / share_, below(hash, total_ - before) < own};
  }

  // Each step back has a chance of at most a half.
  uint64_t position_of(uint64_t turn) const {
    const Wish own = wish(turn);
    if (!own.wants_first) return own.otherwise;
    for (uint64_t wanted = own.first; turn > 0;) {
      const Wish earlier = wish(--turn);
      if (earlier.otherwise != wanted) break;
      if (!earlier.wants_first) return own.otherwise;
      wanted = earlier.first;
    }
    return own.first;
  }

  uint64_t share_, total_, key_;
};

// The inner edge nearest to the middle of parts [low, high).
size_t halve(Integers edges, size_t low, size_t high) {
  const int64_t middle = edges[low] + (edges[high] - edges[low]) / 2;
  const size_t cut = size_t(std::lower_bound(&edges[low + 1], &edges[high - 1], middle) - edges.data);
  return cut > low + 1 && middle - edges[cut - 1] < edges[cut] - middle ? cut - 1 : cut;
}

std::pair<uint64_t, uint64_t> sides(Integers edges, size_t low, size_t cut, size_t high) {
  if (edges[low] < 0 || edges[cut] <= edges[low] || edges[high] <= edges[cut]) {
    throw std::invalid_argument("edges must rise");
  }
  return {edges[cut] - edges[low], edges[high] - edges[cut]};
}

// Deals the positions that have reached parts [low, high) down a tree of forks. `places` says which those are.
void descend(Integers edges, size_t low, size_t high, uint64_t key, Span<size_t> places, Span<int64_t> parts,
             Span<int64_t> turns) {
  if (!places.size) return;
  if (high - low == 1) {
    for (size_t i = 0; i < places.size; ++i) parts[places[i]] = int64_t(low);
    return;
  }
  const size_t cut = halve(edges, low, high);
  const auto [left, right] = sides(edges, low, cut, high);
  const Fork fork(std::min(left, right), left + right, mix(key, cut));
  size_t lefts = 0;
  for (size_t i = 0; i < places.size; ++i) {
    const size_t place = places[i];
    uint64_t position = uint64_t(turns[place]);
    const bool goes_left = fork.deal(position) == (left <= right);
    turns[place] = int64_t(position);
    places[i] = places[lefts], places[lefts] = place;
    lefts += goes_left;
  }
  descend(edges, low, cut, key, {places.data, lefts}, parts, turns);
  descend(edges, cut, high, key, {places.data + lefts, places.size - lefts}, parts, turns);
}

// The same descent for the positions before `count`, of which only the number matters.
void count_down(Integers edges, size_t low, size_t high, uint64_t key, uint64_t count, Span<int64_t> turns) {
  if (high - low == 1) {
    turns[low] = int64_t(count);
    return;
  }
  const size_t cut = halve(edges, low, high);
  const auto [left, right] = sides(edges, low, cut, high);
  uint64_t before = count;
  const bool goes_left = Fork(std::min(left, right), left + right, mix(key, cut)).deal(before) == (left <= right);
  count_down(edges, low, cut, key, goes_left ? before : count - before, turns);
  count_down(edges, cut, high, key, goes_left ? count - before : before, turns);
}

}  // namespace

// Each group has a permutation of its own, and a new one for every lap that an offset takes past the group's size.
void shuffle_within(Integers groups, Integers offsets, Integers sizes, uint64_t key, Span<int64_t> out) {
  // The members of a group are brought together, since a permutation is several times as fast on many at once.
  size_t slots = 1;
  while (slots < 1024 && slots * 8 < groups.size) slots *= 2;
  std::vector<size_t> next(slots + 1), order(groups.size);
  for (size_t i = 0; i < groups.size; ++i) ++next[(uint64_t(groups[i]) & (slots - 1)) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (size_t i = 0; i < groups.size; ++i) order[next[uint64_t(groups[i]) & (slots - 1)]++] = i;
  std::vector<int64_t> run;
  for (size_t first = 0; first < order.size(); first += run.size()) {
    const int64_t group = groups[order[first]];
    const uint64_t offset = uint64_t(offsets[order[first]]), size = uint64_t(sizes[order[first]]);
    if (size == 0 || size > kMaxPermutation) throw std::invalid_argument("a group's size is out of range");
    const uint64_t lap = offset < size ? 0 : offset / size;
    run.clear();
    for (size_t at = first; at < order.size(); ++at) {
      const size_t i = order[at];
      const uint64_t own = uint64_t(offsets[i]);
      if (groups[i] != group || uint64_t(sizes[i]) != size || own < lap * size || own - lap * size >= size) break;
      run.push_back(int64_t(own - lap * size));
    }
    const Permutation permutation(size, mix(mix(key, uint64_t(group)), lap));
    if (run.size() > 1) permutation.apply(run.data(), run.data(), run.size());
    for (size_t at = 0; at < run.size(); ++at) {
      out[order[first + at]] = run.size() > 1 ? run[at] : int64_t(permutation(uint64_t(run[at])));
    }
  }
}

// Part i is owed edges[i + 1] - edges[i] of every edges[last] positions, and gets exactly that many.
void interleave(Integers edges, Integers positions, uint64_t key, Span<int64_t> parts, Span<int64_t> turns) {
  if (edges.size < 2) throw std::invalid_argument("there must be a part");
  std::vector<size_t> places(positions.size);
  for (size_t i = 0; i < positions.size; ++i) places[i] = i, turns[i] = positions[i];
  descend(edges, 0, edges.size - 1, key, {places.data(), places.size()}, parts, turns);
}

// How many of the first `count` positions `interleave` gives to each part.
void count_turns(Integers edges, uint64_t count, uint64_t key, Span<int64_t> turns) {
  if (!turns.size || edges.size != turns.size + 1) throw std::invalid_argument("each part must have two edges");
  count_down(edges, 0, turns.size, key, count, turns);
}

}  // namespace bl
