// A result's arrays on their way through a slot of shared memory. The worker's pickle holds only where each array
// lies, and the consumer's unpickling makes a view there.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core.h"

namespace bl {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kAlwaysCopiedBelow = 16 << 10;  // so that small batches free their slot at once
PyObject* array_in_slot_function;

nb::object view(nb::handle owner, char* data, int ndim, const npy_intp* shape, PyArray_Descr* dtype) {
  Py_INCREF(dtype);
  nb::object array =
      checked(PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, nullptr, data, NPY_ARRAY_CARRAY, nullptr));
  if (PyArray_SetBaseObject(array_of(array), owner.inc_ref().ptr()) < 0) throw nb::python_error();
  return array;
}

// Gives out a slot's memory from its start. A slot that grows is mapped again, so it may be at several addresses.
class SlotArena {
 public:
  SlotArena(nb::object grow, nb::object otherwise) : grow_(std::move(grow)), otherwise_(std::move(otherwise)) {}

  void begin(nb::handle ready) {
    used = 0, mappings_ = nb::list(), parts_.clear();
    if (!ready.is_none()) add(ready);
  }

  nb::object end() {
    parts_.clear();
    nb::object mappings = std::exchange(mappings_, nb::list());
    return Py_REFCNT(mappings.ptr()) > 1 ? mappings : nb::none();
  }

  nb::object allocate(size_t bytes) {
    const npy_intp size = npy_intp(bytes);
    const size_t start = take(bytes);
    return view(mappings_, parts_.back().data + start, 1, &size, descr_of(dtype_of(NPY_UINT8)));
  }

  nb::tuple write(nb::bytes data) {
    const size_t start = copy_in(data.c_str(), data.size());
    return nb::make_tuple(start, start + data.size());
  }

  nb::object reduce(nb::handle value) {
    Contiguous array;
    const bool is_tensor = plain_tensor(value, array);
    if (is_tensor ? PyDict_GET_SIZE(checked(PyObject_GenericGetDict(value.ptr(), nullptr)).ptr())
                  : !plain_array(value, array))
      return otherwise_(value);
    const auto part = std::find_if(parts_.begin(), parts_.end(), [&](const Part& part) {
      return part.data <= array.data && array.data + array.bytes <= part.data + part.size;
    });
    const size_t offset = part == parts_.end() ? copy_in(array.data, array.bytes) : size_t(array.data - part->data);
    // A built-in type goes as its number, which pickles many times faster.
    const nb::object dtype = array.type < 0 ? nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(array_of(value))))
                                            : nb::int_(array.type);
    const nb::object shape = checked(PyArray_IntTupleFromIntp(array.ndim, array.shape));
    return nb::make_tuple(nb::handle(array_in_slot_function), nb::make_tuple(offset, dtype, shape, is_tensor));
  }

  size_t used = 0;

 private:
  struct Part {
    char* data;
    size_t size;
  };

  static bool plain_array(nb::handle value, Contiguous& out) {
    if (!PyArray_CheckExact(value.ptr())) return false;
    PyArrayObject* array = array_of(value);
    PyArray_Descr* dtype = PyArray_DESCR(array);
    const int type = dtype->type_num;
    const bool built_in = PyTypeNum_ISNUMBER(type) && descr_of(dtype_of(type)) == dtype;
    out = {PyArray_BYTES(array), size_t(PyArray_NBYTES(array)), PyArray_NDIM(array), PyArray_DIMS(array),
           built_in ? type : -1};
    return PyArray_IS_C_CONTIGUOUS(array) && !PyDataType_REFCHK(dtype) && out.bytes;
  }

  // `ready` is a mapping, its address, and how many of its bytes may be used.
  void add(nb::handle ready) {
    mappings_.append(ready[0]);
    parts_.push_back({reinterpret_cast<char*>(nb::cast<uintptr_t>(ready[1])), nb::cast<size_t>(ready[2])});
  }

  size_t take(size_t bytes) {
    const size_t start = used;
    if (parts_.empty() || start + bytes > parts_.back().size) add(grow_(start + bytes));
    if (start + bytes > parts_.back().size) throw nb::value_error("the slot has not grown enough");
    used = (start + bytes + kAlignment - 1) / kAlignment * kAlignment;
    return start;
  }

  size_t copy_in(const char* data, size_t bytes) {
    const size_t start = take(bytes);
    copy_rows(parts_.back().data + start, {data}, bytes);
    return start;
  }

  nb::object grow_, otherwise_;
  nb::list mappings_;  // the base of every array that is given out, so its references tell whether any is left
  std::vector<Part> parts_;
};

struct Reading {
  nb::handle owner;
  char* data;
  size_t size, copy_below;
};
thread_local const Reading* reading = nullptr;

nb::object array_in_slot(size_t offset, nb::object dtype, nb::handle shape, bool is_tensor) {
  if (PyLong_Check(dtype.ptr())) dtype = dtype_of(nb::cast<int>(dtype));
  if (!reading || !PyArray_DescrCheck(dtype.ptr())) throw nb::value_error("this is no array in a slot that is being read");
  PyArray_Descr* descr = descr_of(dtype);
  npy_intp dims[NPY_MAXDIMS];
  const int ndim = PyArray_IntpFromSequence(shape.ptr(), dims, NPY_MAXDIMS);
  if (ndim < 0) throw nb::python_error();
  nb::object array = view(reading->owner, reading->data + offset, ndim, dims, descr);
  const size_t bytes = size_t(PyArray_NBYTES(array_of(array)));
  if (offset > reading->size || bytes > reading->size - offset) throw nb::value_error("an array lies outside its slot");
  if (bytes < reading->copy_below) {
    array = empty(ndim, dims, descr);
    copy_rows(PyArray_BYTES(array_of(array)), {reading->data + offset}, bytes);
  }
  return is_tensor ? from_numpy(array) : array;
}

// A plain C function, since pickle can name those.
PyObject* call_array_in_slot(PyObject*, PyObject* arguments) {
  Py_ssize_t offset;
  PyObject *dtype, *shape;
  int is_tensor;
  if (!PyArg_ParseTuple(arguments, "nOOp", &offset, &dtype, &shape, &is_tensor)) return nullptr;
  try {
    return array_in_slot(size_t(offset), nb::borrow(dtype), shape, is_tensor).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

nb::object read_slot(nb::handle loads, nb::handle owner, uintptr_t address, size_t start, size_t stop, size_t copy_below) {
  const Reading now{owner, reinterpret_cast<char*>(address), stop, std::max(copy_below, kAlwaysCopiedBelow)};
  const nb::object pickled = checked(PyMemoryView_FromMemory(now.data + start, Py_ssize_t(stop - start), PyBUF_READ));
  const Reading* outer = std::exchange(reading, &now);
  PyObject* result = PyObject_CallOneArg(loads.ptr(), pickled.ptr());
  reading = outer;
  return checked(result);
}

}  // namespace

void bind_slots(nb::module_& m) {
  static PyMethodDef functions[] = {{"array_in_slot", call_array_in_slot, METH_VARARGS, nullptr}, {}};
  if (PyModule_AddFunctions(m.ptr(), functions) < 0) throw nb::python_error();
  array_in_slot_function = nb::object(m.attr("array_in_slot")).release().ptr();
  nb::class_<SlotArena>(m, "SlotArena")
      .def(nb::init<nb::object, nb::object>())
      .def("begin", &SlotArena::begin, nb::arg("ready").none())
      .def("end", &SlotArena::end)
      .def("allocate", &SlotArena::allocate)
      .def("write", &SlotArena::write)
      .def("reduce", &SlotArena::reduce)
      .def_ro("used", &SlotArena::used);
  m.def("read_slot", &read_slot);
}

}  // namespace bl
