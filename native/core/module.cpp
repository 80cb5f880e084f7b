#define BL_IMPORTS_NUMPY
#include "core.h"

void bl::Integers::check_below(uint64_t n, const char* what) const {
  // With n below 2**63, a value is out of range exactly when it, or n - 1 less it, has its top bit set.
  uint64_t bits = 0;
  for (size_t i = 0; i < size; ++i) bits |= uint64_t(data[i]) | (n - 1 - uint64_t(data[i]));
  if (!(bits >> 63)) return;
  size_t i = 0;
  while (uint64_t(data[i]) < n) ++i;
  PyErr_Format(PyExc_IndexError, "%s %lld is out of range for a length of %llu", what, static_cast<long long>(data[i]),
               static_cast<unsigned long long>(n));
  throw nb::python_error();
}

NB_MODULE(core, m) {
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // a script may well end with live loaders
  bl::bind_bus_guard(m);
  bl::bind_keys(m);
  bl::bind_memory(m);
  bl::bind_gather(m);
  bl::bind_gatherers(m);
  bl::bind_samples(m);
  bl::bind_stack(m);
  bl::bind_tensors(m);
  bl::bind_flat(m);
  bl::bind_generators(m);
  bl::bind_slots(m);
}
