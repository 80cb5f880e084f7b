#include "bus_errors.h"

#include <setjmp.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <atomic>

#include "core.h"

namespace bl {
namespace {

thread_local sigjmp_buf* volatile landing = nullptr;
struct sigaction previous;
volatile sig_atomic_t passed_on = 0;
std::atomic<bool> installed{false};

void on_bus_error(int, siginfo_t* info, void*) {
  // A handler that was installed after ours, such as faulthandler's, raises the signal again for us.
  if (landing && (info->si_code > 0 || info->si_pid == getpid())) siglongjmp(*landing, 1);
  // Not ours, so it goes to the handler before. That one may hand it back, and then it is fatal.
  if (passed_on++) signal(SIGBUS, SIG_DFL);
  else sigaction(SIGBUS, &previous, nullptr);
  if (info->si_code <= 0) raise(SIGBUS);  // a real fault comes again by itself
}

// Asking which handler is installed takes as long as a small gather, so it is done once a clock tick.
bool asked_this_tick() {
#ifdef CLOCK_MONOTONIC_COARSE
  static std::atomic<int64_t> asked{-1};
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = int64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  if (installed && asked == now) return true;
  asked = now;
#endif
  return false;
}

void install() {
  if (asked_this_tick()) return;
  struct sigaction ours {}, found {};
  sigaction(SIGBUS, nullptr, &found);
  if (found.sa_sigaction == on_bus_error) return;
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;  // leaving by a jump must not leave the signal blocked
  previous = found;
  passed_on = 0;
  sigaction(SIGBUS, &ours, nullptr);
  installed = true;
}

bool run(void (*read)(const void*), const void* argument) {
  sigjmp_buf here;
  if (sigsetjmp(here, 0)) {
    landing = nullptr;
    return false;
  }
  landing = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  read(argument);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  landing = nullptr;
  return true;
}

}  // namespace

void bind_bus_guard(nb::module_& m) {
  static const BusGuard table{install, run};
  bus_guard = &table;
  m.attr("bus_guard") = nb::capsule(&table);
}

}  // namespace bl
