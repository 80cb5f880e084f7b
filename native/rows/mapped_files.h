// Many files that are mapped when first read, and that hold no descriptor.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace bl {

// Thrown for a file that cannot be read. `code` is errno, or 0 where the file has changed.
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
    const char* known = mapped_[file].data.load(std::memory_order_acquire);
    return known ? known : map(file);
  }
  // Under `guarded`: whether a file, if it is mapped, still has its last byte that is not zero. A file that is cut reads
  // as zeros up to the end of a page, and only after that raises SIGBUS.
  bool is_whole(size_t file) const {
    const Mapping& mapping = mapped_[file];
    const char* data = mapping.data.load();
    return !data || data[mapping.last.load()] == mapping.last_byte.load();
  }
  // Under `guarded`: whether the bytes up to that one are the same, which they seldom are in a file saved again.
  bool ends_as_before(size_t file) const {
    const Mapping& mapping = mapped_[file];
    const char* data = mapping.data.load();
    return !data || checksum(data, mapping.last.load()) == mapping.sum.load();
  }
  void read(size_t file, int64_t offset, int64_t count, char* out) const;

 private:
  struct Mapping {
    std::atomic<const char*> data{nullptr};
    std::atomic<int64_t> last{0};
    std::atomic<uint64_t> sum{0};
    std::atomic<char> last_byte{0};
  };
  static constexpr int64_t kMarkerBytes = 32;

  // A mapping is whole pages, so a tiny file has these bytes too.
  static uint64_t checksum(const char* data, int64_t last) {
    uint64_t words[kMarkerBytes / 8], sum = 0;
    std::memcpy(words, data + std::max<int64_t>(0, last + 1 - kMarkerBytes), kMarkerBytes);
    for (uint64_t word : words) sum = (sum << 13 | sum >> 51) * 0x9e3779b97f4a7c15 + word;
    return sum;
  }
  bool mark_end(size_t file, const char* data);
  const char* map(size_t file);
  void read_ahead(size_t file);

  std::vector<std::string> paths_;
  std::vector<int64_t> sizes_;
  int64_t most_mapped_;
  std::vector<Mapping> mapped_;
  std::atomic<int64_t> last_opened_{-1};
};

}  // namespace bl
