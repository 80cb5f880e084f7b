// The samplers' inner loops. What they compute is part of the state's format, so it can never change.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bl {

// A stretch of an array that the caller owns.
template <typename T>
struct Span {
  T* data;
  size_t size;
  T& operator[](size_t i) const { return data[i]; }
};

using Integers = Span<const int64_t>;
using Reals = Span<const double>;

// weights.cpp
void exponentiate(Span<double> values);
void build_guide(Reals sums, Span<int64_t> guide);
void draw(Reals sums, Integers guide, Integers positions, uint64_t key, Span<int64_t> out);
void start_race(Reals weights, uint64_t key, Span<uint64_t> entries);
void finish_race(Reals weights, uint64_t key, Span<uint64_t> entries);

// groups.cpp
void shuffle_within(Integers groups, Integers offsets, Integers sizes, uint64_t key, Span<int64_t> out);
void interleave(Integers edges, Integers positions, uint64_t key, Span<int64_t> parts, Span<int64_t> turns);
void count_turns(Integers edges, uint64_t count, uint64_t key, Span<int64_t> turns);

}  // namespace bl
