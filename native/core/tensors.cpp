// Small PyTorch tensors, one after another. `torch.stack` spends longer on each than it takes to copy it, so they are
// read through DLPack's C exchange interface, which needs none of PyTorch's headers or libraries.
#include <algorithm>
#include <atomic>
#include <vector>

#include "core.h"

namespace bl {
namespace {

// The layouts of DLPack 1's DLTensor and DLPackExchangeAPI.
struct Tensor {
  char* data;
  int32_t device, device_number, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t offset;
};
struct Exchange {
  uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* object, Tensor* out);
};
constexpr int32_t kMainMemory = 1;
constexpr uint8_t kInt = 0, kUnsigned = 1, kFloat = 2, kComplex = 5, kBool = 6;
constexpr size_t kSmallTensor = 64 << 10;  // bytes: PyTorch copies larger ones on several threads

const Exchange* exchange_of(PyTypeObject* kind) {
  const nb::object capsule = nb::getattr(reinterpret_cast<PyObject*>(kind), "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return exchange->major == 1 && exchange->describe ? exchange : nullptr;
}

// Describes a tensor, and says whether it is contiguous and in main memory.
bool plain(const Exchange& exchange, nb::handle object, Tensor& tensor) {
  if (exchange.describe(object.ptr(), &tensor)) {
    PyErr_Clear();  // sparse, quantized and the like
    return false;
  }
  int64_t stride = 1;
  for (int d = tensor.ndim; tensor.strides && d-- > 0; stride *= tensor.shape[d]) {
    if (tensor.shape[d] != 1 && tensor.strides[d] != stride) return false;
  }
  return tensor.device == kMainMemory && tensor.data;
}

bool is_row_of(const Tensor& row, const Tensor& whole) {
  return row.code == whole.code && row.bits == whole.bits && row.lanes == whole.lanes && row.ndim + 1 == whole.ndim &&
         std::equal(row.shape, row.shape + row.ndim, whole.shape + 1);
}

// What DLPack does not tell: a gradient to keep, or a conjugation or sign that is yet to be applied. The sign is
// that of a conjugate's imaginary part, which is contiguous only if it is a single number.
PyObject *requires_grad, *is_neg;

bool has_pending(nb::handle tensor, bool single) {
  return checked(PyObject_GetAttr(tensor.ptr(), requires_grad)).ptr() != Py_False ||
         (single && checked(PyObject_CallMethodNoArgs(tensor.ptr(), is_neg)).ptr() != Py_False);
}

bool stack_tensors(nb::handle sequence, nb::handle out) {
  const nb::object tensors = checked(PySequence_Tuple(sequence.ptr()));
  const Exchange* exchange = exchange_of(Py_TYPE(out.ptr()));
  Tensor whole, row;
  if (!exchange || !plain(*exchange, out, whole) || whole.code == kComplex || whole.bits % 8) return false;
  if (whole.ndim == 0 || whole.shape[0] != PyTuple_GET_SIZE(tensors.ptr())) return false;
  size_t bytes = size_t(whole.bits / 8) * whole.lanes;
  for (int d = 1; d < whole.ndim; ++d) bytes *= size_t(whole.shape[d]);

  const bool single = bytes == whole.bits / 8;
  std::vector<const char*> sources;
  for (nb::handle tensor : tensors) {
    if (Py_TYPE(tensor.ptr()) != Py_TYPE(out.ptr()) || has_pending(tensor, single)) return false;
    if (!plain(*exchange, tensor, row) || !is_row_of(row, whole)) return false;
    sources.push_back(row.data + row.offset);
  }
  copy_rows(whole.data + whole.offset, sources, bytes);
  return true;
}

// What `use_torch` was given. It is never freed.
struct Torch {
  PyTypeObject* tensor;
  PyObject* from_numpy;
  const Exchange* exchange;  // null where PyTorch is too old to have it
};
std::atomic<const Torch*> torch = nullptr;

void use_torch(nb::handle module) {
  auto* tensor = reinterpret_cast<PyTypeObject*>(nb::object(module.attr("Tensor")).release().ptr());
  torch = new Torch{tensor, nb::object(module.attr("from_numpy")).release().ptr(), exchange_of(tensor)};
}

bool is_tensor(nb::handle object) {
  const Torch* known = torch;
  return known && Py_TYPE(object.ptr()) == known->tensor;
}

int numpy_type(const Tensor& tensor) {
  if (tensor.lanes != 1) return -1;
  switch (tensor.code * 100 + tensor.bits) {
    case kInt * 100 + 8: return NPY_INT8;
    case kInt * 100 + 16: return NPY_INT16;
    case kInt * 100 + 32: return NPY_INT32;
    case kInt * 100 + 64: return NPY_INT64;
    case kUnsigned * 100 + 8: return NPY_UINT8;
    case kFloat * 100 + 16: return NPY_FLOAT16;
    case kFloat * 100 + 32: return NPY_FLOAT32;
    case kFloat * 100 + 64: return NPY_FLOAT64;
    case kBool * 100 + 8: return NPY_BOOL;
    default: return -1;
  }
}

bool is_ready_for_torch(PyArrayObject* array) {
  const int type = PyArray_TYPE(array);
  return PyArray_ISCARRAY(array) && (type == NPY_FLOAT32 || type == NPY_FLOAT64 || type == NPY_INT64 ||
                                     type == NPY_INT32 || type == NPY_UINT8 || type == NPY_BOOL);
}

// For an array, a tensor, or a dict or tuple of nothing else: the same with tensors throughout, `always` or if it has
// any. Else None.
nb::object flat_tensors(nb::handle batch, bool always) {
  const bool dict = PyDict_CheckExact(batch.ptr()), tuple = PyTuple_CheckExact(batch.ptr());
  const nb::object result = dict ? checked(PyDict_Copy(batch.ptr())) : nb::none();
  const nb::object values = checked(dict    ? PyDict_Values(result.ptr())
                                    : tuple ? PySequence_List(batch.ptr())
                                            : Py_BuildValue("[O]", batch.ptr()));
  size_t arrays = 0, tensors = 0;
  bool ready = true;
  for (nb::handle value : values) {
    if (PyArray_CheckExact(value.ptr())) ++arrays, ready &= is_ready_for_torch(array_of(value));
    else if (is_tensor(value)) ++tensors;
    else return nb::none();
  }
  if (!arrays || !(always || tensors)) return nb::borrow(batch);
  if (!ready) return nb::none();
  const nb::object keys = dict ? checked(PyDict_Keys(result.ptr())) : nb::none();
  for (size_t i = 0; i < arrays + tensors; ++i) {
    if (!is_tensor(values[i])) values[i] = from_numpy(values[i]);
    if (dict) result[keys[i]] = nb::object(values[i]);
  }
  return dict ? result : tuple ? checked(PyList_AsTuple(values.ptr())) : nb::object(values[0]);
}

}  // namespace

nb::object from_numpy(nb::handle array) {
  if (!torch) use_torch(nb::module_::import_("torch"));
  return checked(PyObject_CallOneArg(torch.load()->from_numpy, array.ptr()));
}

bool plain_tensor(nb::handle object, Contiguous& out) {
  Tensor tensor;
  if (!is_tensor(object) || !torch.load()->exchange || has_pending(object, false)) return false;
  if (!plain(*torch.load()->exchange, object, tensor) || tensor.ndim >= 32) return false;
  static_assert(sizeof(npy_intp) == sizeof(int64_t));
  out = {tensor.data + tensor.offset, tensor.bits / 8u, tensor.ndim, reinterpret_cast<const npy_intp*>(tensor.shape),
         numpy_type(tensor)};
  for (int d = 0; d < tensor.ndim; ++d) out.bytes *= size_t(tensor.shape[d]);
  return out.type >= 0 && out.bytes && !(out.bytes == tensor.bits / 8u && has_pending(object, true));
}

nb::object stacked_tensors(nb::handle tuple) {
  Contiguous first;
  if (!plain_tensor(PyTuple_GET_ITEM(tuple.ptr(), 0), first) || first.bytes > kSmallTensor) return nb::none();
  npy_intp shape[NPY_MAXDIMS] = {PyTuple_GET_SIZE(tuple.ptr())};
  std::copy_n(first.shape, first.ndim, shape + 1);
  const nb::object out = from_numpy(empty(first.ndim + 1, shape, descr_of(dtype_of(first.type))));
  return stack_tensors(tuple, out) ? out : nb::none();
}

void bind_tensors(nb::module_& m) {
  requires_grad = PyUnicode_InternFromString("requires_grad");
  is_neg = PyUnicode_InternFromString("is_neg");
  m.def("stack_tensors", &stack_tensors);
  m.def("use_torch", &use_torch);
  m.def("flat_tensors", &flat_tensors, nb::arg("batch").none(), nb::arg("always"));
}

}  // namespace bl
