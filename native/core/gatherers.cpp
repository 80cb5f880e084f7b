// Threads that run gathers and never take the GIL. A small batch is gathered in less time than the GIL takes to
// change hands, so Python threads only slow it down.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "gather.h"
#include "nogil.h"

namespace bl {
namespace {

// Invariant: of `queue_`, the first `begun_` entries are running or done and the rest wait. Only the consumer adds
// and removes entries, as a Python thread, so the threads touch no reference count.
class Gatherers {
 public:
  explicit Gatherers(int count) {
    try {
      for (int i = 0; i < count; ++i) shared_->threads.emplace_back([this] { serve(); });
    } catch (...) {
      close();  // destroying a thread that still runs would end the process
      throw;
    }
  }
  ~Gatherers() { close(); }

  void submit(nb::handle gather, nb::handle indices) {
    Entry entry{plan_work(gather, indices), false};
    {
      const std::lock_guard lock(shared_->mutex);
      queue_.push_back(std::move(entry));
      ++changes_;
    }
    shared_->wanted.notify_one();
  }

  // The oldest gather's result, and the seconds that it took. Until that is done, the caller gathers too.
  nb::object take() {
    if (queue_.empty()) throw nb::index_error("nothing has been submitted");
    {
      NoGil nogil;
      std::unique_lock lock(shared_->mutex);
      while (!queue_.front().done) {
        if (!run_one(lock) && !changes_soon(lock)) shared_->finished.wait(lock);
      }
    }
    const Entry entry = pop();
    return nb::make_tuple(entry.work.finish(), entry.seconds);
  }

  // From any thread. The queue stays, since the consumer may be waiting in `take`, which then finishes by itself.
  void close() {
    if (getpid() != owner_) {
      // A fork has the threads' handles and waiters, but not the threads: joining or destroying those would hang.
      (void)shared_.release();
      return;
    }
    std::vector<std::thread> threads;
    {
      const std::lock_guard lock(shared_->mutex);
      threads.swap(shared_->threads);
      closed_ = true;
      ++changes_;
    }
    shared_->wanted.notify_all();
    for (std::thread& thread : threads) thread.join();
  }

 private:
  struct Entry {
    Work work;
    bool done;
    double seconds = 0;
  };
  struct Shared {
    std::mutex mutex;
    std::condition_variable wanted, finished;
    std::vector<std::thread> threads;
  };

  Entry pop() {
    const std::lock_guard lock(shared_->mutex);
    Entry entry = std::move(queue_.front());
    queue_.pop_front();
    --begun_;
    return entry;
  }

  bool run_one(std::unique_lock<std::mutex>& lock) {
    if (begun_ == queue_.size()) return false;
    Entry& entry = queue_[begun_++];
    lock.unlock();
    const auto started = std::chrono::steady_clock::now();
    entry.work.run();
    entry.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    lock.lock();
    entry.done = true;
    ++changes_;
    return true;
  }

  // To sleep and be woken takes longer than a small gather, so a thread first watches for about that long.
  bool changes_soon(std::unique_lock<std::mutex>& lock) {
    const uint64_t seen = changes_;
    lock.unlock();
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(40);
    while (changes_ == seen && std::chrono::steady_clock::now() < until) std::this_thread::yield();
    lock.lock();
    return changes_ != seen;
  }

  void serve() {
    std::unique_lock lock(shared_->mutex);
    while (!closed_) {
      if (run_one(lock)) {
        shared_->finished.notify_one();
      } else if (!changes_soon(lock)) {
        shared_->wanted.wait(lock);
      }
    }
  }

  std::unique_ptr<Shared> shared_ = std::make_unique<Shared>();
  std::deque<Entry> queue_;
  size_t begun_ = 0;
  std::atomic<uint64_t> changes_ = 0;  // written under the mutex
  bool closed_ = false;
  const pid_t owner_ = getpid();
};

}  // namespace

void bind_gatherers(nb::module_& m) {
  nb::class_<Gatherers>(m, "Gatherers")
      .def(nb::init<int>())
      .def("submit", &Gatherers::submit)
      .def("take", &Gatherers::take)
      .def("close", &Gatherers::close);
}

}  // namespace bl
