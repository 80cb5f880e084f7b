// Rows of one column that is spread over many decoded chunks. Row i of a batch is row rows[i] of chunk which[i].
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "modified.h"
#include "nogil.h"

namespace nb = nanobind;

namespace bl {

namespace json {
void bind(nb::module_& module);
}

namespace {

constexpr size_t kAhead = 6;  // rows whose memory is asked for before their turn

// The chunk that holds a row. A shuffle's rows would mislead the branches of an ordinary search.
int64_t chunk_of(const Indices& starts, int64_t row) {
  const int64_t* found = starts.data();
  for (size_t count = starts.size(); count > 1; count -= count / 2) found += count / 2 * (found[count / 2] <= row);
  check(row >= starts(0) && found + 1 < starts.data() + starts.size());
  return found - starts.data();
}

int64_t locate(Indices starts, nb::ndarray<const bool, nb::ndim<1>, nb::c_contig> is_open, Indices indices,
               nb::ndarray<int64_t, nb::shape<2, -1>, nb::c_contig> out) {
  check(starts.size() == is_open.size() + 1 && out.shape(1) == indices.size());
  for (size_t i = 0; i < indices.size(); ++i) {
    const int64_t number = chunk_of(starts, indices(i));
    if (!is_open(number)) return number;
    out(0, i) = number, out(1, i) = indices(i) - starts(number);
  }
  return -1;
}

// Calls `visit` with a value for each number, which `make` gives when the number is first seen.
template <class Make, class Visit>
void for_each_distinct(size_t count, const int64_t* numbers, Make make, Visit visit) {
  std::vector<std::pair<int64_t, decltype(make(0))>> seen;
  int bits = 4;
  while (size_t(1) << bits < 2 * count) ++bits;
  std::vector<uint32_t> places(size_t(1) << bits);  // in `seen`, counting from 1
  for (size_t i = 0; i < count; ++i) {
    size_t slot = uint64_t(numbers[i]) * 0x9e3779b97f4a7c15 >> (64 - bits);
    while (places[slot] && seen[places[slot] - 1].first != numbers[i]) slot = (slot + 1) & (places.size() - 1);
    if (!places[slot]) seen.emplace_back(numbers[i], make(numbers[i])), places[slot] = uint32_t(seen.size());
    visit(i, seen[places[slot] - 1].second);
  }
}

nb::list chunks_of(Indices starts, Indices indices) {
  check(starts.size());
  std::vector<int64_t> numbers(indices.size());
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = chunk_of(starts, indices(i));
  nb::list found;
  const auto add = [&](int64_t number) { return found.append(number), true; };
  for_each_distinct(numbers.size(), numbers.data(), add, [](size_t, bool) {});
  return found;
}

void take_rows(nb::handle chunks, Indices which, Indices rows, nb::handle out) {
  Buffers buffers;
  const std::string_view target = buffers.add(out, PyBUF_WRITABLE);
  const size_t count = rows.size();
  check(which.size() == count);
  if (target.empty() || !count) return;
  const size_t width = target.size() / count;
  check(width);
  std::vector<const char*> places(count);
  const auto open = [&](int64_t number) {
    const std::string_view source = buffers.add(chunks[nb::int_(number)]);
    return std::pair(source.data(), source.size() / width);
  };
  for_each_distinct(count, which.data(), open, [&](size_t i, std::pair<const char*, size_t> source) {
    check(size_t(rows(i)) < source.second);
    __builtin_prefetch(places[i] = source.first + rows(i) * width);
  });
  NoGil unlocked(target.size() > kKeepGilBytes);
  for (size_t i = 0; i < count; ++i) memcpy(const_cast<char*>(target.data()) + i * width, places[i], width);
}

// Most text is ASCII, which needs no more than a copy.
PyObject* decoded(std::string_view text) {
  uint64_t bits = 0, word;
  if (text.size() >= sizeof word) {
    for (size_t at = 0; at + sizeof word <= text.size(); at += sizeof word) {
      memcpy(&word, text.data() + at, sizeof word), bits |= word;
    }
    memcpy(&word, text.data() + text.size() - sizeof word, sizeof word), bits |= word;
  }
  if (!bits || bits & 0x8080808080808080) return PyUnicode_DecodeUTF8(text.data(), text.size(), nullptr);
  PyObject* made = PyUnicode_New(text.size(), 127);
  if (made) memcpy(PyUnicode_1BYTE_DATA(made), text.data(), text.size());
  return made;
}

// A chunk is int64 offsets, the bytes that they point into, and a byte for each row that is 0 for a null, or nothing.
nb::object take_strings(nb::handle chunks, Indices which, Indices rows, bool text) {
  struct Strings {
    std::string_view offsets, data, valid;
  };
  struct Value {
    const char* bounds;
    std::string_view bytes;
    bool null;
  };
  Buffers buffers;
  const size_t count = rows.size();
  check(which.size() == count);
  std::vector<Value> values(count);
  const auto open = [&](int64_t number) {
    const nb::object chunk = chunks[nb::int_(number)];
    return Strings{buffers.add(chunk[0]), buffers.add(chunk[1]), buffers.add(chunk[2])};
  };
  for_each_distinct(count, which.data(), open, [&](size_t i, const Strings& source) {
    const size_t row = size_t(rows(i));
    check(rows(i) >= 0 && row + 1 < source.offsets.size() / 8);
    values[i] = {source.offsets.data() + 8 * row, source.data, row < source.valid.size() && !source.valid[row]};
    __builtin_prefetch(values[i].bounds);
  });
  for (Value& value : values) {
    uint64_t bounds[2];
    memcpy(bounds, value.bounds, sizeof bounds);
    check(bounds[0] <= bounds[1] && bounds[1] <= value.bytes.size());
    value.bytes = value.bytes.substr(bounds[0], bounds[1] - bounds[0]);
  }
  nb::object result = nb::steal(PyList_New(count));
  if (!result) throw nb::python_error();
  for (size_t i = 0; i < count; ++i) {
    const std::string_view soon = values[std::min(i + kAhead, count - 1)].bytes, value = values[i].bytes;
    for (size_t at = 0; at < std::min<size_t>(soon.size(), 512) + 63; at += 64) __builtin_prefetch(soon.data() + at);
    PyObject* made = values[i].null ? Py_NewRef(Py_None)
                     : text         ? decoded(value)
                                    : PyBytes_FromStringAndSize(value.data(), value.size());
    if (!made) throw nb::python_error();
    PyList_SET_ITEM(result.ptr(), i, made);
  }
  return result;
}

// Python's mmap would hold a descriptor for each chunk.
nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>> map_file(int fd, size_t size) {
  struct Mapping {
    void* start;
    size_t size;
  };
  void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  nb::capsule owner(new Mapping{start, size}, [](void* pointer) noexcept {
    auto mapping = static_cast<Mapping*>(pointer);
    munmap(mapping->start, mapping->size);
    delete mapping;
  });
  return {static_cast<const uint8_t*>(start), {size}, owner};
}

int64_t first_written(nb::list files) {
  for (size_t i = 0; i < files.size(); ++i) {
    nb::handle file = PyList_GET_ITEM(files.ptr(), i);
    struct stat status;
    if (!stat(nb::cast<nb::bytes>(file[0]).c_str(), &status) && status.st_ino == nb::cast<uint64_t>(file[1]) &&
        modified(status) != nb::cast<int64_t>(file[2]))
      return i;
  }
  return -1;
}

}  // namespace

void bind_sparse(nb::module_& module);
void bind_tfrecord(nb::module_& module);

}  // namespace bl

NB_MODULE(columns, module) {
  nb::set_leak_warnings(false);  // daemon threads hold chunks until the process ends
  bl::bind_sparse(module);
  bl::bind_tfrecord(module);
  module.def("locate", bl::locate);
  module.def("chunks_of", bl::chunks_of);
  module.def("take_rows", bl::take_rows);
  module.def("take_strings", bl::take_strings);
  module.def("map_file", bl::map_file);
  module.def("first_written", bl::first_written);
  bl::json::bind(module);
}
