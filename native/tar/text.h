// Names and bytes as Python objects.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

#include "naming.h"

namespace bl::tar {

namespace nb = nanobind;

inline nb::object owned(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

// Bytes that are not UTF-8 become surrogates, as they do in `tarfile`.
inline nb::object to_str(std::string_view text) {
  return owned(PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogateescape"));
}

inline std::string from_str(nb::handle text) {
  nb::object bytes = owned(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"));
  return {PyBytes_AS_STRING(bytes.ptr()), size_t(PyBytes_GET_SIZE(bytes.ptr()))};
}

// Finishes what split_name() does for ASCII.
inline std::string lowered(const std::string& field) {
  return is_ascii(field) ? field : from_str(to_str(field).attr("lower")());
}

inline nb::object blank_bytes(size_t size) { return owned(PyBytes_FromStringAndSize(nullptr, size)); }

// The memory of an object with the buffer protocol, for as long as this lives.
class Buffer {
 public:
  explicit Buffer(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags)) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  char* data() const { return static_cast<char*>(view_.buf); }
  size_t size() const { return view_.len; }
  std::string_view bytes() const { return {data(), size()}; }

 private:
  Py_buffer view_;
};

void bind_splitter(nb::module_& module);
void bind_reader(nb::module_& module);

}  // namespace bl::tar
