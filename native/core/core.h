// What the files of this module share.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL batchline_numpy
#ifndef BL_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <cstdint>
#include <vector>

namespace nb = nanobind;

namespace bl {

inline PyArrayObject* array_of(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object dtype_of(int type) { return checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type))); }
inline PyArray_Descr* descr_of(nb::handle dtype) { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

// The memory of an array or tensor. `type` is NumPy's number for a built-in type, or -1.
struct Contiguous {
  const char* data;
  size_t bytes;
  int ndim;
  const npy_intp* shape;
  int type;
};

// Any integers as a contiguous int64 array; one that is already such is not copied.
struct Integers {
  explicit Integers(nb::handle object) {
    const bool ready = PyArray_CheckExact(object.ptr()) && PyArray_TYPE(array_of(object)) == NPY_INT64 &&
                       PyArray_ISCARRAY_RO(array_of(object));
    array = ready ? nb::borrow(object) : checked(PyArray_FROM_OTF(object.ptr(), NPY_INT64, NPY_ARRAY_IN_ARRAY));
    data = static_cast<const int64_t*>(PyArray_DATA(array_of(array)));
    size = size_t(PyArray_SIZE(array_of(array)));
  }

  // Raises IndexError unless every value is in [0, n).
  void check_below(uint64_t n, const char* what) const;

  nb::object array;
  const int64_t* data;
  size_t size;
};

// An uninitialised, C-contiguous array in batch memory.
nb::object empty(int ndim, const npy_intp* shape, PyArray_Descr* dtype);

// Copies `bytes` from each source, one after another. Whatever owns the sources must outlive the call.
void copy_rows(char* out, const std::vector<const char*>& sources, size_t bytes);

// The arrays stacked in batch memory, or None unless all are plain, contiguous and alike.
nb::object stack(nb::handle sequence);

// Until `use_torch` has been called, nothing counts as a tensor for these two.
// Whether this is a tensor that is no more than contiguous numbers in main memory, of a type that NumPy has.
bool plain_tensor(nb::handle object, Contiguous& out);
// Small, plain tensors stacked in batch memory, or None.
nb::object stacked_tensors(nb::handle tuple);

nb::object from_numpy(nb::handle array);

void bind_bus_guard(nb::module_& m);
void bind_flat(nb::module_& m);
void bind_generators(nb::module_& m);
void bind_keys(nb::module_& m);
void bind_memory(nb::module_& m);
void bind_gather(nb::module_& m);
void bind_gatherers(nb::module_& m);
void bind_samples(nb::module_& m);
void bind_slots(nb::module_& m);
void bind_stack(nb::module_& m);
void bind_tensors(nb::module_& m);

}  // namespace bl
