// What the functions that take rows from many chunks share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstring>
#include <deque>
#include <string_view>

namespace nb = nanobind;

namespace bl {

using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr size_t kKeepGilBytes = 64 << 10;  // a smaller copy is done before another thread could wake

// The memory of some objects with the buffer protocol, for as long as this lives.
class Buffers {
 public:
  Buffers() = default;
  Buffers(const Buffers&) = delete;
  ~Buffers() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  std::string_view add(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &views_.emplace_back(), flags)) {
      views_.pop_back();
      throw nb::python_error();
    }
    return {static_cast<const char*>(views_.back().buf), size_t(views_.back().len)};
  }

 private:
  std::deque<Py_buffer> views_;
};

inline void check(bool sound) {
  if (!sound) throw nb::value_error("a row lies outside its chunk");
}

}  // namespace bl
