// What workers need from the operating system and Python does not offer.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "nogil.h"

namespace nb = nanobind;

namespace {

[[noreturn]] void raise_errno() {
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

// These two are in `os` only if Python was built against a recent C library, which conda's is not.
int memory_file() {
#ifdef __linux__
  constexpr unsigned kCloseOnExec = 1;
  const int fd = syscall(SYS_memfd_create, "batchline", kCloseOnExec);
#else
  FILE* file = tmpfile();
  const int fd = file ? fcntl(fileno(file), F_DUPFD_CLOEXEC, 0) : -1;
  if (file) fclose(file);
#endif
  if (fd < 0) raise_errno();
  return fd;
}

int pidfd_open([[maybe_unused]] int pid) {
#ifdef __linux__
  constexpr long kNumber = 434;  // on every processor; old headers lack the name
  if (const int fd = syscall(kNumber, pid, 0); fd >= 0) return fd;
#else
  errno = ENOSYS;
#endif
  raise_errno();
}

// Unlike Python's mmap, it holds no descriptor.
struct Mapping {
  Mapping(int fd, int64_t offset, size_t bytes) : size(bytes) {
    data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    if (data == MAP_FAILED) raise_errno();
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, size); }

  // One call in place of a fault for every page. It is only a hint, and older kernels refuse it.
  // Asking to read maps existing pages many at a time, and shared memory needs no second fault to be written.
  void populate([[maybe_unused]] size_t start, size_t stop) const {
    if (start > stop || stop > size) throw nb::value_error("outside the mapping");
#ifdef __linux__
    constexpr int kPopulateRead = 22;
    start -= start % size_t(getpagesize());
    bl::NoGil nogil;
    madvise(static_cast<char*>(data) + start, stop - start, kPopulateRead);
#endif
  }

  void free_pages() const {
#ifdef MADV_REMOVE
    madvise(data, size, MADV_REMOVE);
#endif
  }

  void* data;
  size_t size;
};

void free_pages([[maybe_unused]] int fd, [[maybe_unused]] int64_t offset, [[maybe_unused]] int64_t size) {
#ifdef __linux__
  bl::NoGil nogil;
  [[maybe_unused]] const int failed = fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
#endif
}

// The watcher is no Python thread, so it also ends a worker that is stuck with the GIL held. (PR_SET_PDEATHSIG
// would follow the thread that forked, not its process, and a fork server's children have another parent.)
void exit_with(pid_t consumer) {
  int handle = -1;
#ifdef SYS_pidfd_open
  handle = int(syscall(SYS_pidfd_open, consumer, 0));
#endif
  const pid_t parent = getppid();
  std::thread([=] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pollfd watch{handle, POLLIN, 0};
    // Without a pidfd there is no event to wait for, so look twice a second.
    while (poll(&watch, 1, handle < 0 ? 500 : -1) <= 0) {
      if (getppid() != parent || (kill(consumer, 0) && errno == ESRCH)) break;
    }
    _exit(1);
  }).detach();
}

// A worker frees a whole batch of samples at once. By default glibc returns those pages, and faults them in again.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
}

void bind_memory([[maybe_unused]] const std::vector<unsigned>& nodes, [[maybe_unused]] bool interleave) {
#ifdef SYS_set_mempolicy
  constexpr int kBind = 2, kInterleave = 3;
  constexpr unsigned kMostNodes = 1024, kBits = 8 * sizeof(unsigned long);
  unsigned long mask[kMostNodes / kBits] = {};
  for (unsigned node : nodes) {
    if (node >= kMostNodes) throw nb::value_error("no such NUMA node");
    mask[node / kBits] |= 1UL << node % kBits;
  }
  if (syscall(SYS_set_mempolicy, interleave ? kInterleave : kBind, mask, kMostNodes + 1)) raise_errno();
#else
  errno = ENOSYS;
  raise_errno();
#endif
}

}  // namespace

NB_MODULE(process, m) {
  nb::set_leak_warnings(false);
  nb::class_<Mapping>(m, "Mapping")
      .def(nb::init<int, int64_t, size_t>())
      .def_ro("size", &Mapping::size)
      .def_prop_ro("address", [](const Mapping& self) { return reinterpret_cast<uintptr_t>(self.data); })
      .def("populate", &Mapping::populate)
      .def("free_pages", &Mapping::free_pages);
  m.def("memory_file", &memory_file);
  m.def("pidfd_open", &pidfd_open);
  m.def("free_pages", &free_pages);
  m.def("exit_with", &exit_with);
  m.def("keep_freed_memory", &keep_freed_memory);
  m.def("bind_memory", &bind_memory);
}
