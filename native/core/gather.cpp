// Rows of several arrays, picked by index, into batch memory.
#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "bus_errors.h"
#include "copy.h"
#include "gather.h"
#include "nogil.h"

namespace bl {

// The layout is copied when the Gather is made, so that nothing done to the array later can move it.
struct Field {
  nb::object array, dtype;
  const char* data;
  std::vector<npy_intp> shape, strides;
  size_t row;    // bytes in a row
  size_t piece;  // bytes in a row's longest contiguous stretch
  int loose;     // axes 1 .. loose - 1 are outside that stretch
  // For a mapped file: bytes that must stay where they are, and what makes the exception if they do not.
  std::vector<std::pair<const char*, std::string>> markers = {};
  nb::object error = {};
};

namespace {

constexpr size_t kWorthReleasing = 4096;  // bytes

template <size_t Bytes>
void copy_tiny(const Field& field, const int64_t* rows, size_t count, char* out) {
  const char* data = field.data;
  const npy_intp stride = field.strides[0];
  for (size_t i = 0; i < count; ++i) memcpy(out + i * Bytes, data + rows[i] * stride, Bytes);
}

BL_INLINE void copy_rows(const Field& field, const int64_t* rows, size_t count, char* out) {
  const char* data = field.data;
  const npy_intp stride = field.strides[0];
  const size_t row = field.row, ahead = rows_ahead(row);
  for (size_t i = 0; i < count; ++i)
    copy_row(out + i * row, data + rows[i] * stride, data + rows[std::min(i + ahead, count - 1)] * stride, row);
}

BL_AVX2 void copy_rows_avx2(const Field& field, const int64_t* rows, size_t count, char* out) {
  copy_rows(field, rows, count, out);
}

template <size_t Bytes>
char* copy_pieces(const char* from, npy_intp stride, npy_intp count, char* out, size_t bytes = Bytes) {
  for (npy_intp i = 0; i < count; ++i, out += bytes) memcpy(out, from + i * stride, Bytes ? Bytes : bytes);
  return out;
}

char* copy_strided(const Field& field, int axis, const char* from, char* out) {
  const npy_intp count = field.shape[axis], stride = field.strides[axis];
  if (axis + 1 < field.loose) {
    for (npy_intp i = 0; i < count; ++i) out = copy_strided(field, axis + 1, from + i * stride, out);
    return out;
  }
  switch (field.piece) {
    case 1: return copy_pieces<1>(from, stride, count, out);
    case 2: return copy_pieces<2>(from, stride, count, out);
    case 4: return copy_pieces<4>(from, stride, count, out);
    case 8: return copy_pieces<8>(from, stride, count, out);
    default: return copy_pieces<0>(from, stride, count, out, field.piece);
  }
}

void copy(const Field& field, const int64_t* rows, size_t count, char* out) {
  if (field.row == 0) return;
  if (field.loose > 1) {
    for (size_t i = 0; i < count; ++i) out = copy_strided(field, 1, field.data + rows[i] * field.strides[0], out);
    return;
  }
  switch (field.row) {
    case 1: return copy_tiny<1>(field, rows, count, out);
    case 2: return copy_tiny<2>(field, rows, count, out);
    case 4: return copy_tiny<4>(field, rows, count, out);
    case 8: return copy_tiny<8>(field, rows, count, out);
    case 16: return copy_tiny<16>(field, rows, count, out);
    default: return has_avx2() ? copy_rows_avx2(field, rows, count, out) : copy_rows(field, rows, count, out);
  }
}

// False if the field's file has changed. The markers come last, so that they vouch for what was copied.
bool copy_checked(const Field& field, const int64_t* rows, size_t count, char* out) {
  if (field.markers.empty()) return copy(field, rows, count, out), true;
  bool same = true;
  const auto read = [&] {
    copy(field, rows, count, out);
    for (const auto& [place, expected] : field.markers) {
      (void)*static_cast<const volatile char*>(place);
      same &= memcmp(place, expected.data(), expected.size()) == 0;
    }
  };
  return guarded(read) && same;
}

[[noreturn]] void raise_changed(const Field& field) {
  const nb::object error = field.error();
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// Each marker's array must be a view of the field's own mapping, which the field keeps alive.
void add_guard(Field& field, nb::handle guard) {
  for (nb::handle marker : nb::object(guard[0])) {
    const nb::object place = marker[0];
    const auto expected = nb::cast<nb::bytes>(marker[1]);
    if (!PyArray_Check(place.ptr()) || !PyArray_IS_C_CONTIGUOUS(array_of(place)) ||
        size_t(PyArray_NBYTES(array_of(place))) < std::max<size_t>(1, expected.size()))
      throw nb::value_error("a marker needs a contiguous array that is as long as its bytes");
    field.markers.emplace_back(PyArray_BYTES(array_of(place)), std::string(expected.c_str(), expected.size()));
  }
  field.error = guard[1];
}

Field describe(nb::handle object) {
  if (!PyArray_Check(object.ptr())) throw nb::type_error("expected a NumPy array");
  PyArrayObject* array = array_of(object);
  const int ndim = PyArray_NDIM(array);
  if (ndim == 0 || PyDataType_REFCHK(PyArray_DESCR(array)))
    throw nb::value_error("expected an array with rows, and with no Python objects");
  Field field{nb::borrow(object),
              nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(array))),
              PyArray_BYTES(array),
              {PyArray_DIMS(array), PyArray_DIMS(array) + ndim},
              {PyArray_STRIDES(array), PyArray_STRIDES(array) + ndim},
              size_t(PyArray_ITEMSIZE(array)),
              size_t(PyArray_ITEMSIZE(array)),
              ndim};
  for (int axis = ndim - 1; axis > 0; --axis) {
    field.row *= size_t(field.shape[axis]);
    const bool follows_on = field.shape[axis] == 1 || field.strides[axis] == npy_intp(field.piece);
    if (field.loose == axis + 1 && follows_on) field.piece = field.row, field.loose = axis;
  }
  return field;
}

struct Gather {
  Gather(nb::iterable arrays, nb::handle guards) {
    for (nb::handle array : arrays) {
      fields.push_back(describe(array));
      const nb::object guard = guards.is_none() ? nb::none() : nb::object(guards[fields.size() - 1]);
      if (!guard.is_none()) add_guard(fields.back(), guard);
      length = std::min(length, uint64_t(fields.back().shape[0]));
      row_bytes += fields.back().row;
    }
  }

  std::vector<Field> fields;
  uint64_t length = INT64_MAX;
  size_t row_bytes = 0;
};

nb::object gather_now(nb::pointer_and_handle<Gather> self, nb::handle indices) {
  Work work = plan_work(self.h, indices);
  {
    NoGil nogil(work.rows.size() * self.p->row_bytes >= kWorthReleasing);
    work.run();
  }
  return work.finish();
}

// One row of the first array, in ordinary memory.
nb::object one_row(const Gather& gather, int64_t index) {
  const Field& field = gather.fields.at(0);
  const int64_t length = field.shape[0], row = index < 0 ? index + length : index;
  if (row < 0 || row >= length) {
    PyErr_Format(PyExc_IndexError, "index %lld is out of range for a length of %lld", static_cast<long long>(index),
                 static_cast<long long>(length));
    throw nb::python_error();
  }
  auto* dtype = reinterpret_cast<PyArray_Descr*>(field.dtype.inc_ref().ptr());
  nb::object out = checked(PyArray_Empty(int(field.shape.size()) - 1, field.shape.data() + 1, dtype, 0));
  bool whole;
  {
    NoGil nogil(field.row >= kWorthReleasing);
    if (!field.markers.empty()) catch_bus_errors();
    whole = copy_checked(field, &row, 1, PyArray_BYTES(array_of(out)));
  }
  if (!whole) raise_changed(field);
  return checked(PyArray_Return(array_of(out.release())));
}

}  // namespace

Work plan_work(nb::handle owner, nb::handle indices) {
  const Gather& gather = nb::cast<const Gather&>(owner);
  // A copy, so that nothing can change the indices between their check and their use.
  const Integers given(indices);
  if (PyArray_NDIM(array_of(given.array)) != 1) throw nb::value_error("the indices must have one dimension");
  Work work{nb::borrow(owner),
            &gather.fields,
            {given.data, given.data + given.size},
            checked(PyTuple_New(Py_ssize_t(gather.fields.size())))};
  given.check_below(gather.length, "index");
  for (size_t f = 0; f < gather.fields.size(); ++f) {
    const Field& field = gather.fields[f];
    npy_intp shape[NPY_MAXDIMS];
    std::copy(field.shape.begin(), field.shape.end(), shape);
    shape[0] = npy_intp(given.size);
    nb::object out = empty(int(field.shape.size()), shape, reinterpret_cast<PyArray_Descr*>(field.dtype.ptr()));
    PyTuple_SET_ITEM(work.result.ptr(), f, out.release().ptr());
  }
  return work;
}

void Work::run() {
  if (std::any_of(fields->begin(), fields->end(), [](const Field& field) { return !field.markers.empty(); }))
    catch_bus_errors();
  for (size_t f = 0; f < fields->size() && !failed; ++f) {
    char* out = PyArray_BYTES(array_of(PyTuple_GET_ITEM(result.ptr(), f)));
    if (!copy_checked((*fields)[f], rows.data(), rows.size(), out)) failed = &(*fields)[f];
  }
}

nb::object Work::finish() const {
  if (failed) raise_changed(*failed);
  return result;
}

void bind_gather(nb::module_& m) {
  nb::class_<Gather>(m, "Gather")
      .def(nb::init<nb::iterable, nb::handle>(), nb::arg("arrays"), nb::arg("guards") = nb::none())
      .def("__call__", &gather_now)
      .def("row", &one_row);
}

}  // namespace bl
