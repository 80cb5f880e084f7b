#include <system_error>

#include "bus_errors.h"
#include "index.h"
#include "nogil.h"
#include "scanner.h"
#include "shard.h"
#include "text.h"

using namespace bl::tar;

namespace {

PyObject *damage_type, *unreadable_type;

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Damage& damage) {
    nb::object what = owned(PyUnicode_DecodeUTF8(damage.what.data(), damage.what.size(), "backslashreplace"));
    PyErr_SetObject(damage_type, nb::make_tuple(damage.offset, what).ptr());
  } catch (const Unreadable& failure) {
    PyErr_SetObject(unreadable_type, nb::make_tuple(failure.shard, failure.code).ptr());
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

nb::bytes build_index(int fd, uint64_t size) {
  Listing listing;
  {
    bl::NoGil unlocked;
    listing = list_members(fd, size);
  }
  for (std::string& field : listing.fields) field = lowered(field);
  const std::string bytes = lay_out(listing);
  return nb::bytes(bytes.data(), bytes.size());
}

}  // namespace

NB_MODULE(tar, module) {
  bl::import_bus_guard();
  damage_type = PyErr_NewException("batchline._native.tar.Damage", nullptr, nullptr);
  unreadable_type = PyErr_NewException("batchline._native.tar.Unreadable", nullptr, nullptr);
  module.attr("Damage") = nb::handle(damage_type);
  module.attr("Unreadable") = nb::handle(unreadable_type);
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // daemon threads hold readers until the process ends

  module.def("is_header", [](nb::bytes start) { return start.size() >= kBlock && is_header(start.c_str()); });
  module.def("build_index", build_index);
  bind_splitter(module);
  bind_reader(module);
}
