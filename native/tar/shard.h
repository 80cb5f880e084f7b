// One indexed tar file, from which any thread may read.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "index.h"

namespace bl::tar {

// The bytes of an index: a mapping of a file, which holds no descriptor, or a copy.
class Memory {
 public:
  explicit Memory(int fd);
  explicit Memory(std::string_view bytes) : copy_(bytes), bytes_(copy_) {}
  Memory(const Memory&) = delete;
  ~Memory();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string copy_;
  std::string_view bytes_;
  bool mapped_ = false;
};

// Up to this many bytes, a system call costs more than copying them.
constexpr size_t kSmallRead = 8 << 10;

// Reading failed with this errno; 0 means that the file is not the one that was indexed.
struct Unreadable {
  int64_t shard;
  int code;
};

class Shard {
 public:
  // A `cached` file may be evicted, so it is open and locked only while it is read.
  Shard(int64_t number, std::string path, std::unique_ptr<Memory> memory, size_t start, int64_t size, int64_t mtime,
        bool cached);
  ~Shard();

  // The file, for one run of reads.
  class Open {
   public:
    explicit Open(Shard& shard);
    Open(const Open&) = delete;
    ~Open();
    void read(char* into, size_t count, uint64_t offset) const;
    bool mapped() const { return map_; }

   private:
    Shard& shard_;
    const char* map_ = nullptr;
    int fd_;
    bool owned_ = false;
  };

  const Index& index() const { return index_; }
  void prefetch(const Place& place, size_t most) const;
  int64_t number() const { return number_; }
  bool holds(const Place& place) const { return place.offset + place.size <= uint64_t(size_); }

 private:
  void map(int fd);

  const int64_t number_;
  const std::string path_;
  const std::unique_ptr<Memory> memory_;
  const Index index_;
  const int64_t size_, mtime_;
  const bool cached_;
  std::atomic<int> fd_{-1};
  std::atomic<char*> map_{nullptr};
};

}  // namespace bl::tar
