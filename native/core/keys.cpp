// The hash and the permutation, for Python.
#include "core.h"
#include "nogil.h"
#include "permutation.h"

namespace bl {
namespace {

constexpr size_t kWorthReleasing = 1024;

nb::object like(const Integers& input, int type) {
  PyArrayObject* array = array_of(input.array);
  return checked(PyArray_EMPTY(PyArray_NDIM(array), PyArray_DIMS(array), type, 0));
}

uint64_t mix_all(uint64_t key, nb::args words) {
  for (nb::handle word : words) {
    const uint64_t bits = PyLong_AsUnsignedLongLongMask(word.ptr());
    if (bits == uint64_t(-1) && PyErr_Occurred()) throw nb::python_error();
    key = mix(key, bits);
  }
  return key;
}

nb::object mix_each(uint64_t key, nb::handle words) {
  const Integers input(words);
  nb::object result = like(input, NPY_UINT64);
  auto* out = static_cast<uint64_t*>(PyArray_DATA(array_of(result)));
  {
    NoGil nogil(input.size >= kWorthReleasing);
    for (size_t i = 0; i < input.size; ++i) out[i] = mix(key, uint64_t(input.data[i]));
  }
  return result;
}

nb::object permute(nb::handle positions, uint64_t n, uint64_t seed) {
  if (n > kMaxPermutation) throw nb::value_error("a permutation can have at most 2**62 elements");
  const Integers input(positions);
  input.check_below(n, "position");
  nb::object result = like(input, NPY_INT64);
  {
    NoGil nogil(input.size >= kWorthReleasing);
    Permutation(n, seed).apply(input.data, static_cast<int64_t*>(PyArray_DATA(array_of(result))), input.size);
  }
  return result;
}

}  // namespace

void bind_keys(nb::module_& m) {
  m.def("mix", &mix_all);
  m.def("mix_each", &mix_each);
  m.def("permute", &permute);
}

}  // namespace bl
