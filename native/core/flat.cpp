// The commonest collation in one call: like dicts or tuples of arrays, tensors and numbers.
#include <vector>

#include "core.h"

namespace bl {
namespace {

template <typename Number, typename Convert>
nb::object numbers(nb::handle column, PyTypeObject* kind, int type, Convert convert) {
  npy_intp count = PyTuple_GET_SIZE(column.ptr());
  nb::object result = checked(PyArray_EMPTY(1, &count, type, 0));
  auto* out = static_cast<Number*>(PyArray_DATA(array_of(result)));
  for (npy_intp i = 0; i < count; ++i) {
    PyObject* item = PyTuple_GET_ITEM(column.ptr(), i);
    if (Py_TYPE(item) != kind || !convert(item, out[i])) return nb::none();
  }
  return result;
}

nb::object collate_column(nb::handle column) {
  PyObject* first = PyTuple_GET_ITEM(column.ptr(), 0);
  if (PyLong_CheckExact(first)) {
    return numbers<int64_t>(column, &PyLong_Type, NPY_INT64, [](PyObject* item, int64_t& out) {
      int overflow;
      out = PyLong_AsLongLongAndOverflow(item, &overflow);
      return !overflow;
    });
  }
  if (PyFloat_CheckExact(first)) {
    return numbers<double>(column, &PyFloat_Type, NPY_FLOAT64, [](PyObject* item, double& out) {
      out = PyFloat_AS_DOUBLE(item);
      return true;
    });
  }
  return PyArray_Check(first) ? stack(column) : stacked_tensors(column);
}

// A field's value in each sample, or None if one lacks it. `key` is null for tuples.
nb::object column_of(nb::handle samples, PyObject* key, Py_ssize_t place) {
  const Py_ssize_t count = PyTuple_GET_SIZE(samples.ptr());
  nb::object column = checked(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* sample = PyTuple_GET_ITEM(samples.ptr(), i);
    // Not a borrowed reference, which another thread's write to the dict could free.
    PyObject* item = key ? PyObject_GetItem(sample, key) : Py_NewRef(PyTuple_GET_ITEM(sample, place));
    if (!item) return PyErr_Clear(), nb::none();
    PyTuple_SET_ITEM(column.ptr(), i, item);
  }
  return column;
}

nb::object collate_flat(nb::handle sequence, nb::callable otherwise) {
  const nb::object samples = checked(PySequence_Tuple(sequence.ptr()));
  if (PyTuple_GET_SIZE(samples.ptr()) == 0) return nb::none();
  PyObject* first = PyTuple_GET_ITEM(samples.ptr(), 0);
  const bool dicts = PyDict_CheckExact(first);
  if (!dicts && !PyTuple_CheckExact(first)) return nb::none();
  const nb::object keys = dicts ? checked(PyDict_Keys(first)) : nb::none();
  const Py_ssize_t fields = PyObject_Size(dicts ? keys.ptr() : first);
  for (nb::handle sample : samples) {
    if (Py_TYPE(sample.ptr()) != Py_TYPE(first) || PyObject_Size(sample.ptr()) != fields) return nb::none();
  }

  std::vector<nb::object> columns;
  for (Py_ssize_t f = 0; f < fields; ++f) {
    PyObject* key = dicts ? PyList_GET_ITEM(keys.ptr(), f) : nullptr;
    if (key && !PyUnicode_CheckExact(key)) return nb::none();
    columns.push_back(column_of(samples, key, f));
    if (columns.back().is_none()) return nb::none();
  }

  nb::object batch = checked(dicts ? PyDict_New() : PyList_New(0));
  for (Py_ssize_t f = 0; f < fields; ++f) {
    const nb::object key = dicts ? nb::borrow(PyList_GET_ITEM(keys.ptr(), f)) : nb::int_(f);
    nb::object value = collate_column(columns[f]);
    if (value.is_none()) value = otherwise(nb::make_tuple(key), columns[f]);
    if ((dicts ? PyDict_SetItem(batch.ptr(), key.ptr(), value.ptr()) : PyList_Append(batch.ptr(), value.ptr())) < 0)
      throw nb::python_error();
  }
  return dicts ? batch : checked(PyList_AsTuple(batch.ptr()));
}

}  // namespace

void bind_flat(nb::module_& m) { m.def("collate_flat", &collate_flat); }

}  // namespace bl
