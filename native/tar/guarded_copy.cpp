#include "guarded_copy.h"

#include <setjmp.h>
#include <signal.h>

#include <atomic>
#include <cstring>

namespace bl::tar {
namespace {

thread_local sigjmp_buf* volatile landing = nullptr;
struct sigaction previous;
volatile sig_atomic_t passed_on = 0;

void on_bus_error(int, siginfo_t* info, void*) {
  if (landing && info->si_code > 0) siglongjmp(*landing, 1);
  // Not ours, so it goes to the handler before. That one may hand it back, and then it is fatal.
  if (passed_on++) signal(SIGBUS, SIG_DFL);
  else sigaction(SIGBUS, &previous, nullptr);
  if (info->si_code <= 0) raise(SIGBUS);  // a real fault comes again by itself
}

}  // namespace

void catch_bus_errors() {
  struct sigaction ours {}, found {};
  sigaction(SIGBUS, nullptr, &found);
  if (found.sa_sigaction == on_bus_error) return;
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;  // leaving by a jump must not leave the signal blocked
  previous = found;
  passed_on = 0;
  sigaction(SIGBUS, &ours, nullptr);
}

bool guarded_copy(char* into, const char* from, size_t count) {
  sigjmp_buf here;
  if (sigsetjmp(here, 0)) {
    landing = nullptr;
    return false;
  }
  landing = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  memcpy(into, from, count);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  landing = nullptr;
  return true;
}

}  // namespace bl::tar
