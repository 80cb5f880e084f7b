// A gather of rows that are spread over many files.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <optional>

#include "bus_errors.h"
#include "copy.h"
#include "mapped_files.h"
#include "nogil.h"

namespace nb = nanobind;

namespace bl {
namespace {

constexpr size_t kBlock = 512;           // rows located before any is copied
constexpr int64_t kKeepGilBytes = 4096;  // a smaller batch is done before another thread could wake

class Buffer {
 public:
  Buffer(nb::handle array, int flags) {
    if (PyObject_GetBuffer(array.ptr(), &view, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view); }

  Py_buffer view;
};

struct Place {
  size_t file;
  int64_t row;
};

// Row r of file f is `count` items at byte offsets[f] + r * stride.
struct Field {
  Copier copier;
  int64_t count, stride;
  std::vector<int64_t> offsets;

  int64_t offset(Place place) const { return offsets[place.file] + place.row * stride; }
  int64_t bytes() const { return count * copier.item_bytes; }
  int64_t out_bytes() const { return count * copier.out_bytes; }
};

using FieldArguments = std::tuple<std::string, int64_t, int64_t, std::vector<int64_t>>;

std::vector<std::string> names(const std::vector<nb::bytes>& paths) {
  std::vector<std::string> result;
  for (const nb::bytes& path : paths) result.emplace_back(path.c_str(), path.size());
  return result;
}

class RowGather {
 public:
  RowGather(const std::vector<nb::bytes>& paths, const std::vector<int64_t>& sizes, const std::vector<int64_t>& rows,
         const std::vector<FieldArguments>& fields, int64_t most_mapped)
      : files_(names(paths), sizes, most_mapped), starts_{0} {
    if (sizes.size() != paths.size() || rows.size() != paths.size())
      throw std::invalid_argument("every file needs a size and a row count");
    for (int64_t count : rows) {
      int64_t end;
      if (count < 0 || __builtin_add_overflow(starts_.back(), count, &end))
        throw std::invalid_argument("a row count is out of range");
      starts_.push_back(end);
    }
    for (const auto& [kind, count, stride, offsets] : fields) {
      fields_.push_back({copier(kind), count, stride, offsets});
      check_bounds(fields_.back(), sizes, rows);
    }
    while (starts_.back() >> shift_ > static_cast<int64_t>(8 * paths.size())) ++shift_;
    for (int64_t bucket = 0; bucket <= starts_.back() >> shift_; ++bucket)
      first_file_.push_back(search(bucket << shift_, 0, paths.size()));
    first_file_.push_back(paths.size());
  }

  std::optional<std::pair<size_t, int>> gather(nb::handle index_array, nb::list outs) {
    Buffer index_buffer(index_array, PyBUF_C_CONTIGUOUS);
    if (index_buffer.view.itemsize != 8 || outs.size() != fields_.size())
      throw std::invalid_argument("expected int64 indices and one array for each field");
    const auto* indices = static_cast<const int64_t*>(index_buffer.view.buf);
    size_t n = index_buffer.view.len / 8;
    std::deque<Buffer> buffers;
    int64_t total_bytes = 0;
    for (size_t k = 0; k < fields_.size(); ++k) {
      const Buffer& out = buffers.emplace_back(outs[k], PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
      if (out.view.len != static_cast<__int128>(n) * fields_[k].out_bytes())
        throw std::invalid_argument("an output array has the wrong size");
      total_bytes += out.view.len;
    }
    try {
      NoGil released(total_bytes > kKeepGilBytes);
      catch_bus_errors();
      Place places[kBlock];
      for (size_t at = 0; at < n; at += kBlock) {
        const size_t count = std::min(kBlock, n - at);
        for (size_t i = 0; i < count; ++i) places[i] = locate(indices[at + i]);
        for (size_t k = 0; k < fields_.size(); ++k)
          copy_block(fields_[k], places, count, static_cast<char*>(buffers[k].view.buf) + at * fields_[k].out_bytes());
        check_files(places, count);
      }
    } catch (const FileFailure& failure) {
      return std::pair(failure.file, failure.code);
    }
    return std::nullopt;
  }

 private:
  static void check_bounds(const Field& field, const std::vector<int64_t>& sizes, const std::vector<int64_t>& rows) {
    if (field.offsets.size() != sizes.size() || field.count < 0 || field.count > INT64_MAX / 8 || field.stride < 0)
      throw std::invalid_argument("a field's layout is out of range");
    for (size_t file = 0; file < sizes.size(); ++file) {
      __int128 end = static_cast<__int128>(rows[file] - 1) * field.stride + field.offsets[file] + field.bytes();
      if (rows[file] > 0 && (field.offsets[file] < 0 || end > sizes[file]))
        throw std::invalid_argument("a field's rows reach outside their file");
    }
  }

  // The last file in first..last that starts at or before the row.
  size_t search(int64_t row, size_t first, size_t last) const {
    return std::upper_bound(starts_.begin() + first + 1, starts_.begin() + last + 1, row) - starts_.begin() - 1;
  }

  Place locate(int64_t row) const {
    const int64_t total = starts_.back();
    if (row < 0 || row >= total)
      throw std::out_of_range("index " + std::to_string(row) + " is out of range for " + std::to_string(total) +
                              " samples");
    size_t file = first_file_[row >> shift_];
    file += row >= starts_[file + 1];  // without a branch, this settles files of about equal length
    if (row >= starts_[file + 1]) file = search(row, file, first_file_[(row >> shift_) + 1]);
    return {file, row - starts_[file]};
  }

  void copy_block(const Field& field, const Place* places, size_t n, char* out) {
    const char* from[kBlock];
    bool all_mapped = true;
    for (size_t i = 0; i < n; ++i) {
      const char* data = files_.data(places[i].file);
      from[i] = data ? data + field.offset(places[i]) : nullptr;
      all_mapped &= data != nullptr;
    }
    if (all_mapped && guarded([&] { field.copier.copy(from, n, field.count, out); })) return;
    // Row by row, which also finds the file that has changed.
    std::vector<char> unmapped(field.bytes() + 1);
    for (size_t i = 0; i < n; ++i, out += field.out_bytes()) {
      if (!from[i]) {
        files_.read(places[i].file, field.offset(places[i]), field.bytes(), unmapped.data());
        from[i] = unmapped.data();
        field.copier.copy(from + i, 1, field.count, out);
      } else if (!guarded([&] { field.copier.copy(from + i, 1, field.count, out); })) {
        throw FileFailure{places[i].file, 0};
      }
    }
  }

  // After the copy, so that it vouches for what was copied. One file a block gets the dearer check.
  void check_files(const Place* places, size_t n) const {
    volatile size_t file = places[0].file;
    bool same = false;
    const auto check = [&] {
      if (!files_.ends_as_before(file)) return;
      for (size_t i = 1; i < n && starts_.size() > 2; ++i) {
        file = places[i].file;
        if (!files_.is_whole(places[i].file)) return;
      }
      same = true;
    };
    if (!guarded(check) || !same) throw FileFailure{file, 0};
  }

  MappedFiles files_;
  std::vector<int64_t> starts_;  // the first row of each file, then the total
  std::vector<Field> fields_;
  int shift_ = 0;
  std::vector<size_t> first_file_;  // the file that holds row `bucket << shift_`
};

}  // namespace
}  // namespace bl

NB_MODULE(rows, m) {
  bl::import_bus_guard();
  nb::set_leak_warnings(false);  // a daemon thread may still hold a reader at exit
  nb::class_<bl::RowGather>(m, "RowGather")
      .def(nb::init<const std::vector<nb::bytes>&, const std::vector<int64_t>&, const std::vector<int64_t>&,
                    const std::vector<bl::FieldArguments>&, int64_t>())
      .def("gather", &bl::RowGather::gather);
}
