// Rows of one column that is spread over many decoded chunks. Row i of a batch is row rows[i] of chunk which[i].
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "buffers.h"
#include "nogil.h"
#include "modified.h"

namespace nb = nanobind;

namespace bl {

namespace json {
void bind(nb::module_& module);
}

namespace {

constexpr size_t kAhead = 6;  // rows whose memory is asked for before their turn

// What `read` makes of `chunks[number]`, which is asked for once however many rows lie in it.
template <class Read>
auto by_chunk(nb::handle chunks, Read read) {
  using Source = decltype(read(chunks));
  return [chunks, read, found = std::unordered_map<int64_t, Source>()](int64_t number) mutable -> const Source& {
    const auto at = found.find(number);
    return at != found.end() ? at->second : found[number] = read(nb::object(chunks[nb::int_(number)]));
  };
}

void take_rows(nb::handle chunks, Indices which, Indices rows, nb::handle out) {
  Buffers buffers;
  auto sources = by_chunk(chunks, [&](nb::handle chunk) { return buffers.add(chunk); });
  const std::string_view target = buffers.add(out, PyBUF_WRITABLE);
  const size_t count = rows.size();
  check(which.size() == count);
  if (target.empty() || !count) return;
  const size_t width = target.size() / count;
  check(width);
  std::vector<const char*> places(count);
  for (size_t i = 0; i < count; ++i) {
    const std::string_view source = sources(which(i));
    check(size_t(rows(i)) < source.size() / width);
    __builtin_prefetch(places[i] = source.data() + rows(i) * width);
  }
  NoGil unlocked(target.size() > kKeepGilBytes);
  for (size_t i = 0; i < count; ++i) memcpy(const_cast<char*>(target.data()) + i * width, places[i], width);
}

// A chunk is int64 offsets, the bytes that they point into, and a byte for each row that is 0 for a null, or nothing.
nb::list take_strings(nb::handle chunks, Indices which, Indices rows, bool text) {
  struct Strings {
    std::string_view offsets, data, valid;
  };
  Buffers buffers;
  auto sources = by_chunk(chunks, [&](nb::handle chunk) {
    return Strings{buffers.add(chunk[0]), buffers.add(chunk[1]), buffers.add(chunk[2])};
  });
  const size_t count = rows.size();
  check(which.size() == count);
  std::vector<const Strings*> owners(count);
  for (size_t i = 0; i < count; ++i) {
    owners[i] = &sources(which(i));
    check(rows(i) >= 0 && size_t(rows(i)) + 1 < owners[i]->offsets.size() / 8);
    __builtin_prefetch(owners[i]->offsets.data() + 8 * rows(i));
  }
  std::vector<std::string_view> values(count);
  std::vector<bool> nulls(count);
  for (size_t i = 0; i < count; ++i) {
    const Strings& source = *owners[i];
    uint64_t bounds[2];
    memcpy(bounds, source.offsets.data() + 8 * rows(i), sizeof bounds);
    check(bounds[0] <= bounds[1] && bounds[1] <= source.data.size());
    values[i] = source.data.substr(bounds[0], bounds[1] - bounds[0]);
    nulls[i] = size_t(rows(i)) < source.valid.size() && !source.valid[rows(i)];
  }
  nb::list result;
  for (size_t i = 0; i < count; ++i) {
    const std::string_view soon = values[std::min(i + kAhead, count - 1)], value = values[i];
    for (size_t at = 0; at < std::min<size_t>(soon.size(), 512); at += 64) __builtin_prefetch(soon.data() + at);
    PyObject* made = nulls[i] ? Py_NewRef(Py_None)
                     : text   ? PyUnicode_DecodeUTF8(value.data(), value.size(), nullptr)
                              : PyBytes_FromStringAndSize(value.data(), value.size());
    if (!made) throw nb::python_error();
    result.append(nb::steal(made));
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
  module.def("take_rows", bl::take_rows);
  module.def("take_strings", bl::take_strings);
  module.def("map_file", bl::map_file);
  module.def("first_written", bl::first_written);
  bl::json::bind(module);
}
