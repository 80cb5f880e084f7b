#include "shard.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "bus_errors.h"
#include "modified.h"

namespace bl::tar {
namespace {

// The first shards to be read keep their descriptors, and the others open one for each run of reads. Under a shuffle
// no policy does better, and this one needs no lock that a fork could leave held.
std::atomic<int> kept_descriptors{0};

// Those of them that hold small samples are also mapped, up to a total whose page tables take 32 MB.
constexpr int64_t kMostMapped = int64_t(16) << 30;
std::atomic<int64_t> mapped_bytes{0};

int descriptor_allowance() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(limit.rlim_cur / 8, 128);
}

}  // namespace

Memory::Memory(int fd) {
  struct stat status;
  void* start = fstat(fd, &status) ? MAP_FAILED : mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  bytes_ = {static_cast<const char*>(start), size_t(status.st_size)};
  mapped_ = true;
}

Memory::~Memory() {
  if (mapped_) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

Shard::Shard(int64_t number, std::string path, std::unique_ptr<Memory> memory, size_t start, int64_t size,
             int64_t mtime, bool cached)
    : number_(number), path_(std::move(path)), memory_(std::move(memory)), index_(memory_->bytes().substr(start)),
      size_(size), mtime_(mtime), cached_(cached) {}

Shard::~Shard() {
  if (fd_ < 0) return;
  close(fd_);
  --kept_descriptors;
  if (!map_) return;
  munmap(map_, size_);
  mapped_bytes -= size_;
}

void Shard::map(int fd) {
  if (uint64_t(size_) > 2 * kSmallRead * index_.samples() || mapped_bytes + size_ > kMostMapped) return;
  void* start = mmap(nullptr, size_, PROT_READ, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return;
  madvise(start, size_, MADV_RANDOM);
  mapped_bytes += size_;
  map_ = static_cast<char*>(start);
}

Shard::Open::Open(Shard& shard) : shard_(shard), fd_(shard.fd_) {
  if (fd_ < 0) {
    do fd_ = open(shard.path_.c_str(), O_RDONLY | O_CLOEXEC);
    while (fd_ < 0 && errno == EINTR);
    if (fd_ < 0) throw Unreadable{shard.number_, errno};
    int none = -1;
    owned_ = shard.cached_ || kept_descriptors >= descriptor_allowance() ||
             !shard.fd_.compare_exchange_strong(none, fd_);
    if (!owned_) {
      ++kept_descriptors;
      shard.map(fd_);
    }
    if (shard.cached_) flock(fd_, LOCK_SH | LOCK_NB);  // if it is being evicted just now, the open file still serves
  }
  struct stat status;
  const int code = fstat(fd_, &status) ? errno : 0;
  if (code || status.st_size != shard.size_ || modified(status) != shard.mtime_) {
    if (owned_) close(fd_);
    throw Unreadable{shard.number_, code};
  }
  if ((map_ = shard.map_)) catch_bus_errors();
}

Shard::Open::~Open() {
  if (shard_.cached_) flock(fd_, LOCK_UN);  // a fork may have copied the descriptor
  if (owned_) close(fd_);
}

void Shard::prefetch(const Place& place, size_t most) const {
  const char* map = map_;
  if (!map || !holds(place)) return;
  for (size_t at = 0; at < std::min<size_t>(place.size, most); at += 64)
    __builtin_prefetch(map + place.offset + at, 0, 2);
}

void Shard::Open::read(char* into, size_t count, uint64_t offset) const {
  if (!count) return;
  // If the copy fails, the system call says why.
  if (map_ && count <= kSmallRead && offset + count <= uint64_t(shard_.size_) &&
      guarded_copy(into, map_ + offset, count))
    return;
  try {
    if (read_at(fd_, into, count, offset) < count) throw Unreadable{shard_.number_, 0};
  } catch (const std::system_error& error) {
    throw Unreadable{shard_.number_, error.code().value()};
  }
}

}  // namespace bl::tar
