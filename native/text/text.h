// Packing documents into rows. What the planners compute is a stored format, so it can never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace bl {

// Documents are planned this many at a time. Window w has the documents from w * kWindow on.
constexpr int64_t kWindow = 1 << 12;
constexpr int64_t kLongestRow = 1 << 24;
constexpr int64_t kIgnored = -100;

enum class Packing { kSplit, kTruncate, kConcat };

// A plan puts each window's documents in an order. A row takes at most `count` of them, from place `first` of that
// order on, until it is full. It skips `skip` tokens of the first; with kTails, it takes from each what is left after
// the rows that the document fills alone.
struct Row {
  int64_t first, count, skip;
};
constexpr int64_t kTails = -1;

// `count` tokens of a document, from token `start` of the corpus, go to `place` in the batch. Padding has document -1.
struct Piece {
  int64_t place, document, start, count;
};

// Tokens that lie together: `count` of them go to `place`, and the first has that `position` in its piece.
struct Run {
  int64_t place, position, count;
};

// A batch's arrays. Where only the tokens are wanted, the other two are null.
struct Output {
  int64_t *ids, *positions, *labels;
};

// Document d has the tokens from offsets[d] to offsets[d + 1].
struct Corpus {
  const int64_t* offsets;
  int64_t documents;
};

struct WindowTotals {
  int64_t rows, dropped;
};

struct Plan {
  std::vector<uint16_t> order;
  std::vector<Row> rows;
  std::vector<WindowTotals> totals;
};

// plan.cpp
Plan plan_windows(Corpus corpus, int64_t first, int64_t stop, int64_t length, Packing packing, uint64_t seed);

// rows.cpp
std::vector<Piece> find_pieces(Corpus corpus, const uint16_t* order, const std::vector<Row>& rows, int64_t length);
void prefetch(const char* tokens, size_t bytes);
void write_tokens(const char* tokens, char kind, size_t item, Run run, Output out);
void finish_piece(Piece piece, int64_t pad, Output out);

}  // namespace bl
