// Rows of several arrays, picked by index, into batch memory.
#include <algorithm>
#include <cstring>
#include <vector>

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
  explicit Gather(nb::iterable arrays) {
    for (nb::handle array : arrays) {
      fields.push_back(describe(array));
      length = std::min(length, uint64_t(fields.back().shape[0]));
      row_bytes += fields.back().row;
    }
  }

  std::vector<Field> fields;
  uint64_t length = INT64_MAX;
  size_t row_bytes = 0;
};

nb::object gather_now(nb::pointer_and_handle<Gather> self, nb::handle indices) {
  const Work work = plan_work(self.h, indices);
  {
    NoGil nogil(work.rows.size() * self.p->row_bytes >= kWorthReleasing);
    work.run();
  }
  return work.result;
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

void Work::run() const {
  for (size_t f = 0; f < fields->size(); ++f)
    copy((*fields)[f], rows.data(), rows.size(), PyArray_BYTES(array_of(PyTuple_GET_ITEM(result.ptr(), f))));
}

void bind_gather(nb::module_& m) {
  nb::class_<Gather>(m, "Gather").def(nb::init<nb::iterable>()).def("__call__", &gather_now);
}

}  // namespace bl
