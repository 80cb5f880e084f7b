// Reading a mapped file that may be cut short or unreadable, which would end the process with SIGBUS.
// A process has one handler for a signal, so `core` owns it and the other modules call it through this table.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>

namespace bl {

struct BusGuard {
  void (*install)();
  bool (*run)(void (*read)(const void*), const void* argument);
};
inline const BusGuard* bus_guard = nullptr;

// Call it once, when a module is imported.
inline void import_bus_guard() {
  const nanobind::capsule table = nanobind::module_::import_("batchline._native.core").attr("bus_guard");
  bus_guard = static_cast<const BusGuard*>(table.data());
}

// Call it before a run of reads: another library may have taken the signal since.
inline void catch_bus_errors() { bus_guard->install(); }

// False if the system could not supply the bytes. `read` is then left by a jump, so it must own nothing.
template <class Read>
bool guarded(const Read& read) {
  return bus_guard->run([](const void* function) { (*static_cast<const Read*>(function))(); }, &read);
}

inline bool guarded_copy(char* into, const char* from, size_t count) {
  return guarded([=] { std::memcpy(into, from, count); });
}

}  // namespace bl
