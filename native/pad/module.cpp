// Padding for the usual samples: contiguous arrays that differ only in one axis, or lists of integers.
#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "nogil.h"

namespace nb = nanobind;

namespace {

constexpr size_t kWorthReleasing = 1 << 20;  // bytes

// The object as an array that can be copied as bytes, or null.
PyArrayObject* plain(PyObject* object) {
  if (!PyArray_CheckExact(object)) return nullptr;
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  const bool bytes = PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array);
  return bytes && !PyDataType_REFCHK(PyArray_DESCR(array)) ? array : nullptr;
}

bool same_type(PyArrayObject* a, PyArrayObject* b) {
  return PyArray_DESCR(a) == PyArray_DESCR(b) || PyArray_EquivTypes(PyArray_DESCR(a), PyArray_DESCR(b));
}

// A batch of shape (samples, ..., length, ...). Its rows, which begin at the padded axis, are written one by one.
class Batch {
 public:
  Batch(nb::handle out, nb::handle fill, bool left, size_t samples, int axis = 0)
      : axis(axis), array_(plain(out.ptr())), left_(left) {
    PyArrayObject* value = plain(fill.ptr());
    if (!array_ || !value || !PyArray_ISWRITEABLE(array_) || axis < 0 || axis > PyArray_NDIM(array_) - 2 ||
        size_t(PyArray_DIM(array_, 0)) != samples || PyArray_SIZE(value) != 1 || !same_type(array_, value)) {
      throw std::invalid_argument("the batch or its fill value does not fit the samples");
    }
    rows_per_sample = size_t(PyArray_MultiplyList(PyArray_DIMS(array_) + 1, axis));
    length = size_t(PyArray_DIM(array_, axis + 1));
    const size_t item = size_t(PyArray_ITEMSIZE(array_));
    step = item * size_t(PyArray_MultiplyList(PyArray_DIMS(array_) + axis + 2, PyArray_NDIM(array_) - axis - 2));
    if (!item) return;
    pattern_.assign(PyArray_BYTES(value), PyArray_BYTES(value) + item);
    while (pattern_.size() < std::min<size_t>(length * step, 4096)) {
      const size_t filled = pattern_.size();
      pattern_.resize(2 * filled);
      memcpy(pattern_.data() + filled, pattern_.data(), filled);
    }
  }

  // Whether an array has the batch's type, and its size on all other axes.
  bool takes(PyArrayObject* sample) const {
    const int axes = PyArray_NDIM(array_) - 1;
    return sample && PyArray_NDIM(sample) == axes && same_type(array_, sample) &&
           PyArray_CompareLists(PyArray_DIMS(sample), PyArray_DIMS(array_) + 1, axis) &&
           PyArray_CompareLists(PyArray_DIMS(sample) + axis + 1, PyArray_DIMS(array_) + axis + 2, axes - axis - 1);
  }

  bool takes_integers() const { return PyArray_NDIM(array_) == 2 && PyArray_TYPE(array_) == NPY_INT64; }

  size_t bytes() const { return size_t(PyArray_NBYTES(array_)); }

  // Pads a row around `count` entries, at most `length`, and returns where those go.
  char* open(size_t row, size_t count) const {
    char* start = PyArray_BYTES(array_) + row * length * step;
    const size_t real = count * step, padding = length * step - real;
    char* gap = left_ ? start : start + real;
    for (size_t done = 0; done < padding; done += pattern_.size()) {
      memcpy(gap + done, pattern_.data(), std::min(pattern_.size(), padding - done));
    }
    return left_ ? start + padding : start;
  }

  const int axis;
  size_t rows_per_sample, length, step;

 private:
  PyArrayObject* array_;
  bool left_;
  std::vector<char> pattern_;
};

struct Source {
  const char* data;
  size_t count;
};

void copy_rows(const Batch& batch, const std::vector<Source>& sources) {
  bl::NoGil nogil(batch.bytes() >= kWorthReleasing);
  for (size_t row = 0; row < sources.size(); ++row) {
    memcpy(batch.open(row, sources[row].count), sources[row].data, sources[row].count * batch.step);
  }
}

// The tuple keeps the arrays alive while the GIL is released.
bool from_arrays(nb::tuple samples, nb::handle out, nb::handle fill, bool left, int axis) {
  const Batch batch(out, fill, left, samples.size(), axis);
  std::vector<Source> sources;
  sources.reserve(samples.size());
  for (nb::handle sample : samples) {
    PyArrayObject* array = plain(sample.ptr());
    if (!batch.takes(array) || size_t(PyArray_DIM(array, axis)) > batch.length) return false;
    const size_t count = size_t(PyArray_DIM(array, axis));
    for (size_t row = 0; row < batch.rows_per_sample; ++row) {
      sources.push_back({PyArray_BYTES(array) + row * count * batch.step, count});
    }
  }
  copy_rows(batch, sources);
  return true;
}

bool from_joined(nb::handle joined, nb::list counts, nb::handle out, nb::handle fill, bool left) {
  const Batch batch(out, fill, left, counts.size());
  PyArrayObject* array = plain(joined.ptr());
  if (!batch.takes(array)) return false;
  std::vector<Source> sources;
  sources.reserve(counts.size());
  size_t taken = 0;
  for (nb::handle item : counts) {
    const size_t count = nb::cast<size_t>(item);
    if (count > batch.length || count > size_t(PyArray_DIM(array, 0)) - taken) return false;
    sources.push_back({PyArray_BYTES(array) + taken * batch.step, count});
    taken += count;
  }
  copy_rows(batch, sources);
  return true;
}

bool from_lists(nb::tuple samples, nb::handle out, nb::handle fill, bool left) {
  const Batch batch(out, fill, left, samples.size());
  if (!batch.takes_integers()) return false;
  for (size_t row = 0; row < samples.size(); ++row) {
    PyObject* list = PyTuple_GET_ITEM(samples.ptr(), row);
    const nb::ft_object_guard unchanged(list);
    if (!PyList_CheckExact(list) || size_t(PyList_GET_SIZE(list)) > batch.length) return false;
    const size_t count = size_t(PyList_GET_SIZE(list));
    char* place = batch.open(row, count);
    for (size_t i = 0; i < count; ++i) {
      PyObject* item = PyList_GET_ITEM(list, i);
      if (!PyLong_CheckExact(item)) return false;
      int overflow;
      const int64_t number = PyLong_AsLongLongAndOverflow(item, &overflow);
      if (overflow) return false;
      memcpy(place + i * sizeof number, &number, sizeof number);
    }
  }
  return true;
}

}  // namespace

NB_MODULE(pad, m) {
  if (_import_array() < 0) throw nb::python_error();
  m.def("from_arrays", &from_arrays);
  m.def("from_joined", &from_joined);
  m.def("from_lists", &from_lists);
}
