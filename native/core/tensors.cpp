// Small PyTorch tensors, one after another. `torch.stack` spends longer on each than it takes to copy it, so they are
// read through DLPack's C exchange interface, which needs none of PyTorch's headers or libraries.
#include <algorithm>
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
constexpr uint8_t kComplex = 5;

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
    if (Py_TYPE(tensor.ptr()) != Py_TYPE(out.ptr())) return false;
    if (checked(PyObject_GetAttr(tensor.ptr(), requires_grad)).ptr() != Py_False) return false;
    if (single && checked(PyObject_CallMethodNoArgs(tensor.ptr(), is_neg)).ptr() != Py_False) return false;
    if (!plain(*exchange, tensor, row) || !is_row_of(row, whole)) return false;
    sources.push_back(row.data + row.offset);
  }
  copy_rows(whole.data + whole.offset, sources, bytes);
  return true;
}

}  // namespace

void bind_tensors(nb::module_& m) {
  requires_grad = PyUnicode_InternFromString("requires_grad");
  is_neg = PyUnicode_InternFromString("is_neg");
  m.def("stack_tensors", &stack_tensors);
}

}  // namespace bl
