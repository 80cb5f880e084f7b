#include "mapped_files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "bus_errors.h"

namespace bl {
namespace {

constexpr int64_t kReadAheadBytes = 16 << 20;
constexpr int64_t kAdviceBytes = 128 << 10;  // Linux cuts one piece of advice to the disk's read-ahead window

std::atomic<int64_t> mappings{0};

class Descriptor {
 public:
  explicit Descriptor(const std::string& path) {
    do fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    while (fd < 0 && errno == EINTR);
  }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }

  void expect(size_t file, int64_t size) const {
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0) throw FileFailure{file, errno};
    if (status.st_size != size) throw FileFailure{file, 0};
  }

  int fd;
};

}  // namespace

MappedFiles::MappedFiles(std::vector<std::string> paths, std::vector<int64_t> sizes, int64_t most_mapped)
    : paths_(std::move(paths)), sizes_(std::move(sizes)), most_mapped_(most_mapped), mapped_(paths_.size()) {}

MappedFiles::~MappedFiles() {
  for (size_t file = 0; file < mapped_.size(); ++file) {
    if (const char* data = mapped_[file].data.load()) {
      munmap(const_cast<char*>(data), sizes_[file]);
      --mappings;
    }
  }
}

// Threads that map a file at once store the same values.
bool MappedFiles::mark_end(size_t file, const char* data) {
  const int64_t page = getpagesize(), last_page = (sizes_[file] - 1) / page * page;
  return guarded([&] {
    int64_t last = sizes_[file] - 1;
    while (last > last_page && !data[last]) --last;
    mapped_[file].last = last;
    mapped_[file].last_byte = data[last];
    mapped_[file].sum = checksum(data, last);
  });
}

const char* MappedFiles::map(size_t file) {
  read_ahead(file);
  if (mappings.load() >= most_mapped_) return nullptr;
  Descriptor opened(paths_[file]);
  opened.expect(file, sizes_[file]);
  void* data = mmap(nullptr, sizes_[file], PROT_READ, MAP_SHARED, opened.fd, 0);
  if (data == MAP_FAILED) return nullptr;
  if (!mark_end(file, static_cast<const char*>(data))) {
    munmap(data, sizes_[file]);
    throw FileFailure{file, 0};
  }
  const char* rival = nullptr;
  if (!mapped_[file].data.compare_exchange_strong(rival, static_cast<const char*>(data))) {
    munmap(data, sizes_[file]);
    return rival;
  }
  ++mappings;
  return static_cast<const char*>(data);
}

// The system reads ahead within a file, but cannot know which file comes next.
void MappedFiles::read_ahead(size_t file) {
  bool in_order = last_opened_.exchange(file) + 1 == static_cast<int64_t>(file);
  if (!in_order || file + 1 == paths_.size()) return;
#ifdef POSIX_FADV_WILLNEED
  Descriptor next(paths_[file + 1]);
  if (next.fd < 0) return;  // reported when its turn comes
  for (int64_t at = 0; at < std::min(sizes_[file + 1], kReadAheadBytes); at += kAdviceBytes)
    posix_fadvise(next.fd, at, kAdviceBytes, POSIX_FADV_WILLNEED);
#endif
}

void MappedFiles::read(size_t file, int64_t offset, int64_t count, char* out) const {
  Descriptor opened(paths_[file]);
  opened.expect(file, sizes_[file]);
  for (int64_t done = 0; done < count;) {
    ssize_t got = pread(opened.fd, out + done, std::min<int64_t>(count - done, 1 << 30), offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) throw FileFailure{file, got < 0 ? errno : 0};
    done += got;
  }
}

}  // namespace bl
