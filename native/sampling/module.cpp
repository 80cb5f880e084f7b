#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "hash.h"
#include "nogil.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Integers = Vector<const int64_t>;
using Reals = Vector<const double>;

template <typename T>
bl::Span<T> span(const Vector<T>& array) {
  return {array.data(), array.size()};
}

template <typename First, typename... Others>
void same_size(const First& first, const Others&... others) {
  if (((others.size() != first.size()) || ...)) throw std::invalid_argument("the arrays differ in size");
}

// Taking the GIL back can cost a whole switch interval, which short work does not repay.
bl::NoGil unlocked(size_t work) { return bl::NoGil(work > 4096); }

}  // namespace

NB_MODULE(sampling, m) {
  m.def("digest", [](Vector<const uint64_t> words, uint64_t grain) {
    if (grain == 0 || (grain & (grain - 1))) throw std::invalid_argument("the grain must be a power of two");
    const auto scope = unlocked(words.size());
    const auto all = span(words);
    uint64_t sum = 0;
    for (size_t i = 0; i < all.size; ++i) sum += bl::mix(i, (all[i] + grain / 2) & ~(grain - 1));
    return sum;
  });
  m.def(
      "exponentiate",
      [](Vector<double> values) {
        const auto scope = unlocked(values.size());
        bl::exponentiate(span(values));
      },
      "values"_a.noconvert());
  m.def(
      "build_guide",
      [](Reals sums, Vector<int64_t> guide) {
        const auto scope = unlocked(sums.size());
        bl::build_guide(span(sums), span(guide));
      },
      "sums"_a, "guide"_a.noconvert());
  m.def(
      "draw",
      [](Reals sums, Integers guide, Integers positions, uint64_t key, Vector<int64_t> out) {
        same_size(positions, out);
        const auto scope = unlocked(out.size());
        bl::draw(span(sums), span(guide), span(positions), key, span(out));
      },
      "sums"_a, "guide"_a, "positions"_a, "key"_a, "out"_a.noconvert());
  m.def(
      "start_race",
      [](Reals weights, uint64_t key, Vector<uint64_t> entries) {
        same_size(weights, entries);
        const auto scope = unlocked(entries.size());
        bl::start_race(span(weights), key, span(entries));
      },
      "weights"_a, "key"_a, "entries"_a.noconvert());
  m.def(
      "finish_race",
      [](Reals weights, uint64_t key, Vector<uint64_t> entries) {
        const auto scope = unlocked(entries.size());
        bl::finish_race(span(weights), key, span(entries));
      },
      "weights"_a, "key"_a, "entries"_a.noconvert());
  m.def(
      "shuffle_within",
      [](Integers groups, Integers offsets, Integers sizes, uint64_t key, Vector<int64_t> out) {
        same_size(groups, offsets, sizes, out);
        const auto scope = unlocked(out.size());
        bl::shuffle_within(span(groups), span(offsets), span(sizes), key, span(out));
      },
      "groups"_a, "offsets"_a, "sizes"_a, "key"_a, "out"_a.noconvert());
  m.def(
      "interleave",
      [](Integers edges, Integers positions, uint64_t key, Vector<int64_t> parts, Vector<int64_t> turns) {
        same_size(positions, parts, turns);
        const auto scope = unlocked(positions.size());
        bl::interleave(span(edges), span(positions), key, span(parts), span(turns));
      },
      "edges"_a, "positions"_a, "key"_a, "parts"_a.noconvert(), "turns"_a.noconvert());
  m.def(
      "count_turns",
      [](Integers edges, uint64_t count, uint64_t key, Vector<int64_t> turns) {
        bl::count_turns(span(edges), count, key, span(turns));
      },
      "edges"_a, "count"_a, "key"_a, "turns"_a.noconvert());
}
