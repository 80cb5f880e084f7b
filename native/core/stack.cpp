// Like arrays, one after another, into batch memory.
#include <algorithm>
#include <cstring>
#include <vector>

#include "copy.h"
#include "core.h"
#include "nogil.h"

namespace bl {
namespace {

constexpr size_t kWorthReleasing = 256 << 10;  // bytes
constexpr size_t kLargeRow = 32 << 10, kUncachedBatch = 8 << 20;

bool plain(PyObject* object) {
  if (!PyArray_CheckExact(object)) return false;
  return PyArray_IS_C_CONTIGUOUS(array_of(object)) && PyArray_ISNOTSWAPPED(array_of(object));
}

// A batch that is larger than the caches waits for memory. Four streams, with their lines asked for early on both
// sides, keep more requests in flight than memcpy does.
void copy_uncached(char* out, const char* from, size_t bytes) {
  constexpr size_t kLine = 64, kStreams = 4, kAhead = 8 * kLine;
  const size_t part = bytes / kStreams / kLine * kLine, whole = kStreams * part;
  for (size_t start = 0; start < part; start += kLine) {
    for (size_t at = start; at < whole; at += part) {
      __builtin_prefetch(from + at + kAhead);
      __builtin_prefetch(out + at + kAhead, 1);
      memcpy(out + at, from + at, kLine);
    }
  }
  memcpy(out + whole, from + whole, bytes - whole);
}

}  // namespace

void copy_rows(char* out, const std::vector<const char*>& sources, size_t bytes) {
  const size_t count = sources.size(), ahead = rows_ahead(bytes);
  NoGil nogil(bytes * count >= kWorthReleasing);
  if (bytes >= kLargeRow && bytes * count >= kUncachedBatch) {
    for (size_t i = 0; i < count; ++i) copy_uncached(out + i * bytes, sources[i], bytes);
    return;
  }
  for (size_t i = 0; i < count; ++i) copy_row(out + i * bytes, sources[i], sources[std::min(i + ahead, count - 1)], bytes);
}

nb::object stack(nb::handle sequence) {
  // The tuple keeps the arrays alive while the GIL is released.
  const nb::object arrays = checked(PySequence_Tuple(sequence.ptr()));
  const size_t count = size_t(PyTuple_GET_SIZE(arrays.ptr()));
  if (count == 0 || !plain(PyTuple_GET_ITEM(arrays.ptr(), 0))) return nb::none();
  PyArrayObject* first = array_of(PyTuple_GET_ITEM(arrays.ptr(), 0));
  PyArray_Descr* dtype = PyArray_DESCR(first);
  if (PyDataType_REFCHK(dtype) || PyArray_NDIM(first) >= 32) return nb::none();

  std::vector<const char*> sources(count);
  for (size_t i = 0; i < count; ++i) {
    PyObject* item = PyTuple_GET_ITEM(arrays.ptr(), i);
    if (!plain(item)) return nb::none();
    PyArrayObject* array = array_of(item);
    const bool same_type = PyArray_DESCR(array) == dtype || PyArray_EquivTypes(PyArray_DESCR(array), dtype);
    if (!same_type || !PyArray_SAMESHAPE(array, first)) return nb::none();
    sources[i] = PyArray_BYTES(array);
  }

  npy_intp shape[NPY_MAXDIMS] = {npy_intp(count)};
  std::copy_n(PyArray_DIMS(first), PyArray_NDIM(first), shape + 1);
  const size_t bytes = size_t(PyArray_NBYTES(first));
  nb::object result = empty(PyArray_NDIM(first) + 1, shape, dtype);
  copy_rows(PyArray_BYTES(array_of(result)), sources, bytes);
  return result;
}

void bind_stack(nb::module_& m) { m.def("stack", &stack); }

}  // namespace bl
