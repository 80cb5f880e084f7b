// The offset index of one shard: how it is built from a file, and how it is laid out.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bl::tar {

// The layout is Head, Row[samples + 1], Place[members], uint32 name starts[fields + 1], the keys, the field names.
struct Head {
  uint64_t samples, members, fields, key_bytes, name_bytes;
};

struct Row {
  uint32_t first_member, key_start;
};

struct Place {
  uint64_t offset;
  uint64_t size : 40, field : 24;
};

struct Listing {
  struct Entry {
    Place place;
    uint32_t sample;
    uint64_t header;
  };
  std::vector<Entry> entries;
  std::vector<uint32_t> key_starts{0};
  std::string keys;
  std::vector<std::string> fields;

  std::string_view key(size_t sample) const {
    return std::string_view(keys).substr(key_starts[sample], key_starts[sample + 1] - key_starts[sample]);
  }
};

// Reads up to `count` bytes; fewer only at the end of the file. Throws std::system_error.
size_t read_at(int fd, char* into, size_t count, uint64_t offset);

Listing list_members(int fd, uint64_t size);
std::string lay_out(const Listing& listing);

// A view of laid-out bytes. The constructor checks every bound, and throws std::invalid_argument.
class Index {
 public:
  explicit Index(std::string_view bytes);

  size_t samples() const { return head_.samples; }
  const Place* begin(size_t sample) const { return places_ + rows_[sample].first_member; }
  const Place* end(size_t sample) const { return begin(sample + 1); }
  void prefetch(size_t sample) const { __builtin_prefetch(rows_ + sample); }
  std::string_view key(size_t sample) const {
    return {keys_ + rows_[sample].key_start, rows_[sample + 1].key_start - rows_[sample].key_start};
  }
  std::string_view field(size_t id) const {
    return {names_ + name_starts_[id], name_starts_[id + 1] - name_starts_[id]};
  }

 private:
  Head head_;
  const Row* rows_;
  const Place* places_;
  const uint32_t* name_starts_;
  const char *keys_, *names_;
};

}  // namespace bl::tar
