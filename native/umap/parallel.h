#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <system_error>
#include <thread>
#include <vector>

namespace bl {

// Calls work(0) … work(count - 1), which must not throw. No task may read what another writes, so that the result
// does not depend on the number of threads.
template <class Work>
void parallel_for(size_t count, size_t threads, const Work& work) {
  std::atomic<size_t> next{0};
  const auto drain = [&] {
    for (size_t task; (task = next++) < count;) work(task);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(drain);
  } catch (const std::system_error&) {
    // The threads that did start do all the work.
  }
  drain();
  for (auto& helper : helpers) helper.join();
}

}  // namespace bl
