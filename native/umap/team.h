#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace bl {

// The calling thread and its helpers, for rounds of work so short that starting a thread for each would eat the gain.
// Invariant: `run` returns only when every task of its round has ended, so `work_` outlives its last use.
class Team {
 public:
  explicit Team(size_t size) {
    helpers_.reserve(size);
    try {
      while (helpers_.size() + 1 < size) helpers_.emplace_back([this] { help(); });
    } catch (const std::system_error&) {
      // The threads that did start do all the work.
    }
  }

  ~Team() {
    change([&] { closing_ = true; });
    for (auto& helper : helpers_) helper.join();
  }

  // Calls work(0) … work(count - 1). No task may read what another writes, so that the team's size changes no result.
  void run(size_t count, const std::function<void(size_t)>& work) {
    if (count == 1) return work(0);
    change([&] { work_ = &work, unfinished_ = count, untaken_ = count; });
    drain();
    await([&] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void help() {
    while (!closing_) {
      drain();
      await([&] { return untaken_ || closing_; });
    }
  }

  void drain() {
    for (size_t left = untaken_; left; left = untaken_) {
      if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
      try {
        (*work_)(left - 1);
      } catch (...) {
        change([&] { failure_ = std::current_exception(); });
      }
      if (--unfinished_ == 0) change([] {});
    }
  }

  template <class Edit>
  void change(const Edit& edit) {
    const std::lock_guard<std::mutex> lock(mutex_);
    edit();
    changed_.notify_all();
  }

  // Waking a sleeping core takes as long as a task does, so a thread stays awake briefly before it sleeps.
  template <class Ready>
  void await(const Ready& ready) {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
    while (std::chrono::steady_clock::now() < until) {
      if (ready()) return;
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, ready);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void(size_t)>* work_ = nullptr;
  std::atomic<size_t> untaken_{0}, unfinished_{0};
  std::atomic<bool> closing_{false};
  std::exception_ptr failure_;
  std::vector<std::thread> helpers_;
};

}  // namespace bl
