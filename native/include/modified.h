// When a file was last written, as Python's `st_mtime_ns` gives it.
#pragma once

#include <sys/stat.h>

#include <cstdint>

inline int64_t modified(const struct stat& status) {
#ifdef __APPLE__
  return status.st_mtimespec.tv_sec * int64_t(1000000000) + status.st_mtimespec.tv_nsec;
#else
  return status.st_mtim.tv_sec * int64_t(1000000000) + status.st_mtim.tv_nsec;
#endif
}
