#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "../rows/mapped_files.h"
#include "bus_errors.h"
#include "nogil.h"
#include "text.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <int Width>
using Records = nb::ndarray<const int64_t, nb::shape<-1, Width>, nb::c_contig, nb::device::cpu>;
using Out = nb::ndarray<int64_t, nb::c_contig, nb::device::cpu>;

// Taking the GIL back can cost a whole switch interval, which short work does not repay.
constexpr size_t kWorthReleasing = 1 << 14;  // tokens
// Pieces are short and lie far apart, so each would begin with a wait for memory.
constexpr ptrdiff_t kPiecesAhead = 2;
// With the 32,000 of the rows module, this stays under the system's limit.
constexpr int64_t kMostMapped = 16'000;

// The records as a NumPy array with a column for each field.
template <class Field, class Record>
nb::ndarray<nb::numpy, Field> as_array(std::vector<Record> records) {
  records.reserve(1);
  auto* kept = new std::vector<Record>(std::move(records));
  const nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<std::vector<Record>*>(held); });
  return {kept->data(), {kept->size(), sizeof(Record) / sizeof(Field)}, owner};
}

bl::Corpus corpus_of(const Vector<const int64_t>& offsets) {
  if (!offsets.size()) throw std::invalid_argument("offsets must not be empty");
  return {offsets.data(), int64_t(offsets.size()) - 1};
}

// The tokens alone, or the tokens, positions and labels.
bl::Output output_of(const std::vector<Out>& arrays) {
  if (arrays.size() == 1) return {arrays[0].data(), nullptr, nullptr};
  if (arrays.size() != 3 || arrays[1].size() != arrays[0].size() || arrays[2].size() != arrays[0].size()) {
    throw std::invalid_argument("the output must be one array, or three of one size");
  }
  return {arrays[0].data(), arrays[1].data(), arrays[2].data()};
}

// Pieces that are known to lie within a batch of `size` tokens, and a corpus of `tokens`.
struct Pieces {
  Pieces(const Records<4>& array, size_t size, int64_t tokens = INT64_MAX)
      : first(reinterpret_cast<const bl::Piece*>(array.data())), last(first + array.shape(0)) {
    for (const bl::Piece& piece : *this) {
      if (piece.place < 0 || piece.start < 0 || piece.count < 0 || piece.count > int64_t(size) - piece.place ||
          (piece.document >= 0 && piece.count > tokens - piece.start)) {
        throw std::invalid_argument("a piece lies outside the batch or the corpus");
      }
    }
  }
  const bl::Piece* begin() const { return first; }
  const bl::Piece* end() const { return last; }

  const bl::Piece *first, *last;
};

class TokenFiles {
 public:
  TokenFiles(const std::vector<nb::bytes>& paths, std::vector<int64_t> sizes, std::vector<int64_t> headers, char kind,
             int64_t item)
      : files_(strings(paths), sizes, kMostMapped), headers_(std::move(headers)), kind_(kind), item_(item) {
    if (sizes.size() != paths.size() || headers_.size() != paths.size() || item < 1 || item > 8 || item & (item - 1)) {
      throw std::invalid_argument("the files are not described alike");
    }
    for (size_t file = 0; file < sizes.size(); ++file) {
      if (headers_[file] < 0 || headers_[file] > sizes[file]) throw std::invalid_argument("a header is too long");
      starts_.push_back(starts_.back() + (sizes[file] - headers_[file]) / item);
    }
  }

  // The number of a file that could not be read, with errno, or 0 if it has changed.
  std::optional<std::pair<size_t, int>> copy(Records<4> array, const std::vector<Out>& arrays) {
    const bl::Output out = output_of(arrays);
    const Pieces pieces(array, arrays[0].size(), starts_.back());
    const bl::NoGil scope(arrays[0].size() >= kWorthReleasing);
    bl::catch_bus_errors();
    try {
      for (const bl::Piece& next : pieces) {
        if (pieces.end() - &next > kPiecesAhead) prefetch((&next)[kPiecesAhead]);
        for (bl::Piece piece = next; piece.document >= 0 && piece.count;) {
          const size_t file = file_of(piece.start);
          const int64_t count = std::min(piece.count, starts_[file + 1] - piece.start);
          const bl::Run run{piece.place, piece.place - next.place, count};
          read(file, headers_[file] + (piece.start - starts_[file]) * item_, run, out);
          piece.place += count, piece.start += count, piece.count -= count;
        }
      }
    } catch (const bl::FileFailure& failure) {
      return std::pair(failure.file, failure.code);
    }
    return std::nullopt;
  }

 private:
  static std::vector<std::string> strings(const std::vector<nb::bytes>& paths) {
    std::vector<std::string> found;
    for (const nb::bytes& path : paths) found.emplace_back(path.c_str(), path.size());
    return found;
  }

  size_t file_of(int64_t token) const {
    return std::upper_bound(starts_.begin(), starts_.end(), token) - starts_.begin() - 1;
  }

  void prefetch(const bl::Piece& piece) {
    if (piece.document < 0 || !piece.count) return;
    const size_t file = file_of(piece.start);
    if (const char* data = files_.data(file)) {
      const int64_t count = std::min(piece.count, starts_[file + 1] - piece.start);
      bl::prefetch(data + headers_[file] + (piece.start - starts_[file]) * item_, count * item_);
    }
  }

  void read(size_t file, int64_t offset, bl::Run run, bl::Output out) {
    if (const char* data = files_.data(file)) {
      bool same = false;
      bl::guarded([&] {
        bl::write_tokens(data + offset, kind_, item_, run, out);
        same = files_.is_whole(file) && files_.ends_as_before(file);
      });
      if (!same) throw bl::FileFailure{file, 0};
    } else {
      std::vector<char> bytes(run.count * item_);
      files_.read(file, offset, run.count * item_, bytes.data());
      bl::write_tokens(bytes.data(), kind_, item_, run, out);
    }
  }

  bl::MappedFiles files_;
  std::vector<int64_t> headers_, starts_{0};
  char kind_;
  int64_t item_;
};

nb::tuple plan(Vector<const int64_t> offsets, int64_t first, int64_t stop, int64_t length, bl::Packing packing,
               uint64_t seed) {
  const bl::Corpus corpus = corpus_of(offsets);
  bl::Plan made;
  {
    const bl::NoGil scope;
    made = bl::plan_windows(corpus, first, stop, length, packing, seed);
  }
  return nb::make_tuple(as_array<uint16_t>(std::move(made.order)), as_array<int64_t>(std::move(made.rows)),
                        as_array<int64_t>(std::move(made.totals)));
}

auto pieces_of(Vector<const int64_t> offsets, Vector<const uint16_t> order, Vector<const int64_t> table,
               Vector<const int64_t> indices, int64_t length) {
  const bl::Corpus corpus = corpus_of(offsets);
  if (int64_t(order.size()) != corpus.documents || length < 1) throw std::invalid_argument("the plan does not fit");
  const auto* rows = reinterpret_cast<const bl::Row*>(table.data());
  const int64_t count = int64_t(table.size() / 3);
  std::vector<bl::Row> wanted;
  for (size_t i = 0; i < indices.size(); ++i) {
    const int64_t index = indices(i);
    if (index < -count || index >= count) {
      throw std::out_of_range("index " + std::to_string(index) + " is out of range for " + std::to_string(count) +
                              " rows");
    }
    wanted.push_back(rows[index < 0 ? index + count : index]);
  }
  return as_array<int64_t>(bl::find_pieces(corpus, order.data(), wanted, length));
}

void copy_pieces(nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu> tokens, Records<4> array,
                 const std::vector<Out>& arrays) {
  const bl::Output out = output_of(arrays);
  const auto code = nb::dlpack::dtype_code(tokens.dtype().code);
  const bool is_signed = code == nb::dlpack::dtype_code::Int;
  if (!is_signed && code != nb::dlpack::dtype_code::UInt) throw std::invalid_argument("tokens must be integers");
  const Pieces pieces(array, arrays[0].size(), int64_t(tokens.size()));
  const size_t item = tokens.itemsize();
  const bl::NoGil scope(arrays[0].size() >= kWorthReleasing);
  const char* data = static_cast<const char*>(tokens.data());
  for (const bl::Piece& piece : pieces) {
    if (pieces.end() - &piece > kPiecesAhead) {
      const bl::Piece& later = (&piece)[kPiecesAhead];
      if (later.document >= 0) bl::prefetch(data + later.start * item, later.count * item);
    }
    if (piece.document < 0) continue;
    bl::write_tokens(data + piece.start * item, is_signed ? 'i' : 'u', item, {piece.place, 0, piece.count}, out);
  }
}

void finish_rows(Records<4> array, int64_t pad, const std::vector<Out>& arrays) {
  const bl::Output out = output_of(arrays);
  if (!out.labels) return;
  for (const bl::Piece& piece : Pieces(array, arrays[0].size())) bl::finish_piece(piece, pad, out);
}

}  // namespace

NB_MODULE(text, m) {
  nb::set_leak_warnings(false);  // a daemon thread may still hold a corpus at exit
  bl::import_bus_guard();
  m.attr("WINDOW") = bl::kWindow;
  m.attr("LONGEST_ROW") = bl::kLongestRow;
  m.attr("IGNORED") = bl::kIgnored;
  nb::enum_<bl::Packing>(m, "Packing")
      .value("SPLIT", bl::Packing::kSplit)
      .value("TRUNCATE", bl::Packing::kTruncate)
      .value("CONCAT", bl::Packing::kConcat);
  nb::class_<TokenFiles>(m, "TokenFiles")
      .def(nb::init<const std::vector<nb::bytes>&, std::vector<int64_t>, std::vector<int64_t>, char, int64_t>())
      .def("copy", &TokenFiles::copy, "pieces"_a, "out"_a.noconvert());
  m.def("plan", &plan);
  m.def("pieces_of", &pieces_of);
  m.def("copy_pieces", &copy_pieces, "tokens"_a, "pieces"_a, "out"_a.noconvert());
  m.def("finish_rows", &finish_rows, "pieces"_a, "pad"_a, "out"_a.noconvert());
}
