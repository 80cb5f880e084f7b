#pragma once

#include <Python.h>
#include <unistd.h>

namespace bl {

// Releases the GIL for a scope. Use it in place of nb::gil_scoped_release, which aborts the process when a daemon
// thread returns during the interpreter's shutdown: Python then unwinds the thread through noexcept frames.
class NoGil {
 public:
  explicit NoGil(bool release = true) : state_(release ? PyEval_SaveThread() : nullptr) {}
  NoGil(const NoGil&) = delete;
  ~NoGil() {
    if (!state_) return;
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace bl
