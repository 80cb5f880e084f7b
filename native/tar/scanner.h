// Walks the headers of tar archives (v7, ustar, pax, GNU). It does no I/O: it says which bytes it wants next.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

namespace bl::tar {

constexpr size_t kBlock = 512;
constexpr size_t kMaxExtendedHeader = 1 << 20;
// The end marker, and padding to a record of up to 1 MiB. A longer run is what a lost part of a file looks like.
constexpr uint64_t kMaxZeros = (1 << 20) + 2 * kBlock;

struct Damage {
  uint64_t offset;
  std::string what;
};

// A regular file or a hard link.
struct Member {
  std::string name;
  std::optional<std::string> link;
  uint64_t header = 0, offset = 0, size = 0;
  uint64_t archive = 0;  // how many end markers came before it
};

bool is_header(const char* block);

// A name as it can stand in a message: quoted, short, and without control characters.
std::string shown(std::string_view name);

class Scanner {
 public:
  uint64_t offset() const { return offset_; }
  size_t wanted() const { return extension_ ? extension_size_ : kBlock; }

  // Takes the wanted() bytes at offset(). A member stays valid until the next call.
  const Member* take(const char* bytes);

  // Checks that the input may end at `size`. `tail` is what lies between offset() and there.
  void finish(uint64_t size, std::string_view tail) const;

 private:
  const Member* take_header(const char* block);
  void take_extension(std::string_view text);
  void take_pax(std::string_view records);

  uint64_t offset_ = 0, zeros_ = 0;
  char extension_ = 0;  // the type of the extended header whose text comes next
  size_t extension_size_ = 0;
  bool extended_ = false;  // an extended header still waits for its member
  std::optional<std::string> name_, link_;
  std::optional<uint64_t> size_;
  Member member_;
  std::unordered_set<size_t> special_;  // the path hashes of symbolic links, devices and pipes
};

}  // namespace bl::tar
