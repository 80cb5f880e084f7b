// From a planned row to its pieces, and from those to the arrays of a batch.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "cpu.h"
#include "text.h"

namespace bl {
namespace {

template <class T>
BL_INLINE int64_t token_at(const char* tokens, int64_t i) {
  T token;
  std::memcpy(&token, tokens + i * sizeof(T), sizeof(T));  // a header may leave them unaligned
  return int64_t(token);
}

template <class T>
BL_INLINE void write_three(const char* __restrict tokens, int64_t count, int64_t position, int64_t* __restrict ids,
                           int64_t* __restrict positions, int64_t* __restrict labels) {
  for (int64_t i = 0; i < count; ++i) ids[i] = labels[i] = token_at<T>(tokens, i), positions[i] = position + i;
}

template <class T>
BL_INLINE void write_from(const char* __restrict tokens, Run run, Output out) {
  if (!out.labels) {
    for (int64_t i = 0; i < run.count; ++i) out.ids[run.place + i] = token_at<T>(tokens, i);
    return;
  }
  write_three<T>(tokens, run.count, run.position, out.ids + run.place, out.positions + run.place,
                 out.labels + run.place);
}

BL_INLINE void write_any(const char* tokens, char kind, size_t item, Run run, Output out) {
  const bool is_signed = kind == 'i';
  if (item == 1) return is_signed ? write_from<int8_t>(tokens, run, out) : write_from<uint8_t>(tokens, run, out);
  if (item == 2) return is_signed ? write_from<int16_t>(tokens, run, out) : write_from<uint16_t>(tokens, run, out);
  if (item == 4) return is_signed ? write_from<int32_t>(tokens, run, out) : write_from<uint32_t>(tokens, run, out);
  write_from<int64_t>(tokens, run, out);
}

BL_AVX2 void write_avx2(const char* tokens, char kind, size_t item, Run run, Output out) {
  write_any(tokens, kind, item, run, out);
}

[[noreturn]] void damaged() { throw std::invalid_argument("the plan does not fit the documents; clear the cache"); }

void add_pieces(Corpus corpus, const uint16_t* order, Row row, int64_t length, int64_t place, std::vector<Piece>& out) {
  const int64_t end = place + length;
  for (int64_t at = row.first; at < row.first + row.count && place < end; ++at) {
    const int64_t document = at / kWindow * kWindow + order[at];
    if (document >= corpus.documents) damaged();
    const int64_t start = corpus.offsets[document], tokens = corpus.offsets[document + 1] - start;
    const int64_t skip = row.skip == kTails ? (tokens - 1) / length * length : at == row.first ? row.skip : 0;
    if (const int64_t count = std::min(tokens - skip, end - place); count > 0) {
      out.push_back({place, document, start + skip, count});
      place += count;
    }
  }
  if (place < end) out.push_back({place, -1, 0, end - place});
}

}  // namespace

std::vector<Piece> find_pieces(Corpus corpus, const uint16_t* order, const std::vector<Row>& rows, int64_t length) {
  // Each look-up depends on the one before, so the rows wait for memory together, a step at a time.
  for (const Row& row : rows) {
    if (row.first < 0 || row.count < 1 || row.count > corpus.documents - row.first || row.skip < kTails) damaged();
    __builtin_prefetch(order + row.first);
  }
  for (const Row& row : rows) {
    for (int64_t at = row.first; at < row.first + std::min<int64_t>(row.count, 32); ++at) {
      __builtin_prefetch(corpus.offsets + std::min(at / kWindow * kWindow + order[at], corpus.documents));
    }
  }
  std::vector<Piece> pieces;
  for (size_t i = 0; i < rows.size(); ++i) add_pieces(corpus, order, rows[i], length, int64_t(i) * length, pieces);
  return pieces;
}

// Further on, the processor has noticed the stream.
void prefetch(const char* tokens, size_t bytes) {
  for (size_t at = 0; at < std::min<size_t>(bytes, 8192); at += 64) __builtin_prefetch(tokens + at);
}

void write_tokens(const char* tokens, char kind, size_t item, Run run, Output out) {
  has_avx2() ? write_avx2(tokens, kind, item, run, out) : write_any(tokens, kind, item, run, out);
}

void finish_piece(Piece piece, int64_t pad, Output out) {
  if (piece.document < 0) {
    std::fill_n(out.ids + piece.place, piece.count, pad);
    std::iota(out.positions + piece.place, out.positions + piece.place + piece.count, int64_t(0));
    std::fill_n(out.labels + piece.place, piece.count, kIgnored);
  } else if (piece.count) {
    out.labels[piece.place] = kIgnored;
  }
}

}  // namespace bl
