// Batch memory. A fresh block costs a page fault for every 4 KB, so blocks come back here when their last view dies.
#include <sys/mman.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "core.h"

namespace bl {
namespace {

constexpr size_t kPooledFrom = 16 << 10;  // malloc serves smaller blocks well
constexpr size_t kHugeFrom = 4 << 20;
constexpr size_t kMostIdleBlocks = 32;
constexpr size_t kMostIdleBytes = size_t(512) << 20;

struct Block {
  void* data;
  size_t size;
};

// Newest last, and never destroyed: arrays may die after static destructors have run.
std::vector<Block>& idle = *new std::vector<Block>;
size_t idle_bytes = 0;
// Its holder makes no call to Python. A fork waits for such threads, so no child finds it locked.
std::mutex idle_mutex;

// While set, a function from a byte count to a uint8 array, which stands in for the pool on this thread.
thread_local PyObject* allocator = nullptr;

void trim(size_t blocks, size_t bytes) {
  while (idle.size() > blocks || idle_bytes > bytes) {
    idle_bytes -= idle.front().size;
    free(idle.front().data);
    idle.erase(idle.begin());
  }
}

void give_back(PyObject* capsule) {
  const Block block{PyCapsule_GetPointer(capsule, nullptr), reinterpret_cast<size_t>(PyCapsule_GetContext(capsule))};
  const std::lock_guard lock(idle_mutex);
  idle.push_back(block);
  idle_bytes += block.size;
  trim(kMostIdleBlocks, kMostIdleBytes);
}

Block take(size_t bytes) {
  // Eight sizes to each doubling, so that ragged batches find blocks too.
  const size_t step = size_t(1) << (60 - __builtin_clzll(bytes));
  const size_t size = (bytes + step - 1) / step * step;
  {
    const std::lock_guard lock(idle_mutex);
    for (size_t i = idle.size(); i-- > 0;) {
      if (idle[i].size != size) continue;
      const Block block = idle[i];
      idle.erase(idle.begin() + i);
      idle_bytes -= size;
      return block;
    }
  }
  void* data = nullptr;
  if (posix_memalign(&data, size >= kHugeFrom ? 2 << 20 : 64, size)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (size >= kHugeFrom) madvise(data, size, MADV_HUGEPAGE);
#endif
  return {data, size};
}

nb::object empty_from_python(nb::handle shape, nb::handle dtype) {
  PyArray_Descr* descr = nullptr;
  if (!PyArray_DescrConverter(dtype.ptr(), &descr)) throw nb::python_error();
  const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(descr));
  npy_intp dims[NPY_MAXDIMS];
  const int ndim = PyArray_IntpFromSequence(shape.ptr(), dims, NPY_MAXDIMS);
  if (ndim < 0) throw nb::python_error();
  if (ndim > NPY_MAXDIMS) throw nb::value_error("too many dimensions");
  return empty(ndim, dims, descr);
}

}  // namespace

nb::object empty(int ndim, const npy_intp* shape, PyArray_Descr* dtype) {
  npy_intp bytes = PyDataType_ELSIZE(dtype);
  bool sane = true;
  for (int d = 0; d < ndim; ++d) sane = sane && shape[d] >= 0 && !__builtin_mul_overflow(bytes, shape[d], &bytes);
  if (!sane || size_t(bytes) < kPooledFrom || PyDataType_REFCHK(dtype)) {
    Py_INCREF(dtype);
    return checked(PyArray_Empty(ndim, shape, dtype, 0));
  }
  nb::object base;
  void* data;
  if (allocator) {
    base = nb::handle(allocator)(bytes);
    if (!PyArray_Check(base.ptr()) || PyArray_NBYTES(array_of(base)) < bytes)
      throw nb::value_error("the allocator must return an array of the size asked for");
    data = PyArray_DATA(array_of(base));
  } else {
    const Block block = take(size_t(bytes));
    base = checked(PyCapsule_New(data = block.data, nullptr, give_back));
    PyCapsule_SetContext(base.ptr(), reinterpret_cast<void*>(block.size));
  }
  Py_INCREF(dtype);
  nb::object result =
      checked(PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, nullptr, data, NPY_ARRAY_CARRAY, nullptr));
  if (PyArray_SetBaseObject(array_of(result), base.release().ptr()) < 0) throw nb::python_error();
  return result;
}

void bind_memory(nb::module_& m) {
  m.def("empty", &empty_from_python, nb::arg("shape"), nb::arg("dtype"));
  m.def("free_idle_memory", [] {
    const std::lock_guard lock(idle_mutex);
    trim(0, 0);
  });
  m.def(
      "swap_allocator",
      [](nb::object function) {
        nb::object before = allocator ? nb::steal(allocator) : nb::none();
        allocator = function.is_none() ? nullptr : function.release().ptr();
        return before;
      },
      nb::arg("allocator").none());
}

}  // namespace bl
