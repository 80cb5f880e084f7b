#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "hash.h"
#include "text.h"

namespace bl {
namespace {

template <class T>
void shuffle(T* items, size_t count, uint64_t key) {
  for (size_t i = 1; i < count; ++i) std::swap(items[i], items[below(mix(key, i), i + 1)]);
}

// The open rows by their free room, for finding the tightest that takes a piece. Among equals, the last to be added.
class OpenRows {
 public:
  explicit OpenRows(int64_t length)
      : heads_(length + 1, -1), words_(length / 64 + 1), groups_(length / 4096 + 1), next_(kWindow) {}

  void add(int32_t row, uint32_t room) {
    next_[row] = heads_[room];
    heads_[room] = row;
    words_[room / 64] |= bit(room);
    groups_[room / 4096] |= bit(room / 64);
  }

  // Takes out a row with the least room of at least `size`, and sets `room` to that. -1 if there is none.
  int32_t take(uint32_t size, uint32_t& room) {
    size_t word = size / 64;
    uint64_t found = words_[word] & ~(bit(size) - 1);
    if (!found) {
      size_t group = word / 64;
      uint64_t later = groups_[group] & ~(bit(word) | (bit(word) - 1));
      while (!later) {
        if (++group == groups_.size()) return -1;
        later = groups_[group];
      }
      word = 64 * group + __builtin_ctzll(later);
      found = words_[word];
    }
    room = uint32_t(64 * word + __builtin_ctzll(found));
    const int32_t row = heads_[room];
    heads_[room] = next_[row];
    if (heads_[room] < 0 && !(words_[word] &= ~bit(room))) groups_[word / 64] &= ~bit(word);
    return row;
  }

  void clear() {
    for (uint32_t room; take(1, room) >= 0;) {
    }
  }

 private:
  static uint64_t bit(size_t place) { return uint64_t(1) << place % 64; }

  std::vector<int32_t> heads_;
  std::vector<uint64_t> words_, groups_;  // a bit for each room that some row has, and for each word that is not zero
  std::vector<int32_t> next_;
};

// A stable radix sort.
void sort_longest_first(std::vector<uint16_t>& documents, const std::vector<uint32_t>& sizes, int64_t length) {
  constexpr uint32_t kBits = 9, kMask = (1 << kBits) - 1;
  std::vector<uint16_t> sorted(documents.size());
  for (uint32_t shift = 0; length >> shift; shift += kBits) {
    const auto digit = [&](uint16_t document) { return (uint32_t(length) - sizes[document]) >> shift & kMask; };
    uint32_t starts[kMask + 2] = {};
    for (uint16_t document : documents) ++starts[digit(document) + 1];
    std::partial_sum(starts, starts + kMask + 2, starts);
    for (uint16_t document : documents) sorted[starts[digit(document)]++] = document;
    documents.swap(sorted);
  }
}

struct Window {
  const int64_t* offsets;
  int64_t first;  // its first document
  size_t count;
  uint64_t key;

  int64_t tokens(size_t document) const { return offsets[document + 1] - offsets[document]; }
};

// Best fit, longest piece first. Gives the number of tokens dropped.
int64_t best_fit(Window window, int64_t length, bool truncate, OpenRows& open, uint16_t* order, std::vector<Row>& out) {
  std::vector<uint32_t> sizes(window.count);
  int64_t dropped = 0;
  for (size_t d = 0; d < window.count; ++d) {
    const int64_t tokens = window.tokens(d);
    sizes[d] = uint32_t(tokens <= length ? tokens : truncate ? length : (tokens - 1) % length + 1);
    if (truncate) dropped += tokens - sizes[d];
  }
  std::vector<uint16_t> documents(order, order + window.count);
  sort_longest_first(documents, sizes, length);
  const size_t packed = std::partition_point(documents.begin(), documents.end(), [&](auto d) { return sizes[d] > 0; }) -
                        documents.begin();

  std::vector<Row> rows;
  std::vector<int32_t> row_of(packed);
  for (size_t i = 0; i < packed; ++i) {
    const uint32_t size = sizes[documents[i]];
    uint32_t room = uint32_t(length);
    if ((row_of[i] = open.take(size, room)) < 0) {
      row_of[i] = int32_t(rows.size());
      rows.push_back({0, 0, truncate ? 0 : kTails});
    }
    ++rows[row_of[i]].count;
    if (room > size) open.add(row_of[i], room - size);
  }
  open.clear();

  int64_t end = window.first;
  for (Row& row : rows) row.first = end += row.count;
  for (size_t i = packed; i-- > 0;) order[--rows[row_of[i]].first - window.first] = documents[i];
  std::copy(documents.begin() + packed, documents.end(), order + packed);
  for (size_t i = 0; i < packed && !truncate; ++i) {
    const int64_t tokens = window.tokens(order[i]);
    for (int64_t skip = 0; skip + length < tokens; skip += length) rows.push_back({window.first + int64_t(i), 1, skip});
  }
  shuffle(rows.data(), rows.size(), mix(window.key, 1));
  out.insert(out.end(), rows.begin(), rows.end());
  return dropped;
}

// A row belongs to the window in which it starts, and may run on into the next.
void concat(Window window, int64_t length, int64_t documents, const uint16_t* order, std::vector<Row>& out) {
  int64_t skip = (length - window.offsets[0] % length) % length;
  for (size_t i = 0; i < window.count; ++i) {
    const int64_t tokens = window.tokens(order[i]), place = window.first + int64_t(i);
    for (; skip < tokens; skip += length) out.push_back({place, documents - place, skip});
    skip -= tokens;
  }
}

}  // namespace

Plan plan_windows(Corpus corpus, int64_t first, int64_t stop, int64_t length, Packing packing, uint64_t seed) {
  if (length < 1 || length > kLongestRow || first < 0) throw std::invalid_argument("there is no such plan");
  Plan plan;
  OpenRows open(packing == Packing::kConcat ? 1 : length);
  for (int64_t number = first; number < stop && number * kWindow < corpus.documents; ++number) {
    const int64_t start = number * kWindow;
    const Window window{corpus.offsets + start, start, size_t(std::min(kWindow, corpus.documents - start)),
                        mix(seed, uint64_t(number))};
    if (window.offsets[0] < 0 || !std::is_sorted(window.offsets, window.offsets + window.count + 1)) {
      throw std::invalid_argument("the documents' offsets must not fall");
    }
    plan.order.resize(plan.order.size() + window.count);
    uint16_t* order = plan.order.data() + plan.order.size() - window.count;
    std::iota(order, order + window.count, 0);
    if (seed || packing != Packing::kConcat) shuffle(order, window.count, mix(window.key, 0));
    const size_t before = plan.rows.size();
    int64_t dropped = 0;
    if (packing == Packing::kConcat) {
      concat(window, length, corpus.documents, order, plan.rows);
    } else {
      dropped = best_fit(window, length, packing == Packing::kTruncate, open, order, plan.rows);
    }
    plan.totals.push_back({int64_t(plan.rows.size() - before), dropped});
  }
  return plan;
}

}  // namespace bl
