// Many files that are mapped when first read, and that hold no descriptor.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace bl {

// Thrown for a file that cannot be read. `code` is errno, or 0 where the file no longer has its size.
struct FileFailure {
  size_t file;
  int code;
};

// No lock is taken, so any thread may read, and so may a child forked at any moment.
class MappedFiles {
 public:
  // `most_mapped` counts the mappings of all instances, since the system's limit is on the process.
  MappedFiles(std::vector<std::string> paths, std::vector<int64_t> sizes, int64_t most_mapped);
  MappedFiles(const MappedFiles&) = delete;
  ~MappedFiles();

  // The file's bytes, or null where it cannot be mapped and `read` must serve.
  const char* data(size_t file) {
    const char* known = data_[file].load(std::memory_order_acquire);
    return known ? known : map(file);
  }
  void read(size_t file, int64_t offset, int64_t count, char* out) const;

 private:
  const char* map(size_t file);
  void read_ahead(size_t file);

  std::vector<std::string> paths_;
  std::vector<int64_t> sizes_;
  int64_t most_mapped_;
  std::vector<std::atomic<const char*>> data_;
  std::atomic<int64_t> last_opened_{-1};
};

}  // namespace bl
