#include "index.h"

#include <unistd.h>

#include <cstring>
#include <memory>
#include <stdexcept>
#include <system_error>
#include <unordered_map>
#include <unordered_set>

#include "naming.h"
#include "scanner.h"

namespace bl::tar {
namespace {

constexpr uint64_t kMaxMemberSize = (uint64_t(1) << 40) - 1, kMaxFields = (1 << 24) - 1, kMaxCount = UINT32_MAX - 1;

// Serves the scanner from a window that is wide among small members and narrow among large ones.
class Window {
 public:
  explicit Window(int fd) : fd_(fd), bytes_(new char[kMaxExtendedHeader]) {}

  std::string_view at(uint64_t offset, size_t count) {
    if (offset + count > start_ + size_) {
      width_ = offset > start_ + size_ + kNear ? kNarrow : std::min(2 * width_, kWide);
      start_ = offset;
      size_ = read_at(fd_, bytes_.get(), std::max(width_, count), offset);
    }
    return {bytes_.get() + (offset - start_), std::min<size_t>(count, start_ + size_ - offset)};
  }

 private:
  static constexpr size_t kNarrow = 4 * kBlock, kNear = 8 << 10, kWide = 128 << 10;
  int fd_;
  std::unique_ptr<char[]> bytes_;
  uint64_t start_ = 0;
  size_t size_ = 0, width_ = kNarrow;
};

// Gathers members into samples, wherever in one archive they lie.
class Grouper {
 public:
  Listing listing;

  void add(const Member& member) {
    if (member.archive != archive_) start_archive(member.archive);
    if (member.link == member.name) return;  // tar was given the file twice
    if (member.size > kMaxMemberSize) throw Damage{member.header, shown(member.name) + " is over the limit of 1 TiB"};
    Place place = member.link ? target(member) : Place{member.offset, member.size, 0};
    std::string_view key;
    if (!split_name(member.name, key, field_)) {
      places_[normal_path(member.name)] = place;
      return;
    }
    if (listing.entries.size() >= kMaxCount || listing.keys.size() + key.size() > kMaxCount ||
        listing.fields.size() >= kMaxFields || name_bytes_ + field_.size() > kMaxCount)
      throw Damage{member.header, "too many members or names for one shard; split it"};
    place.field = field_id();
    listing.entries.push_back({place, sample_id(key), member.header});
  }

 private:
  void start_archive(uint64_t archive) {
    archive_ = archive;
    first_entry_ = linkable_ = listing.entries.size();
    first_sample_ = known_ = listing.key_starts.size() - 1;
    samples_ = decltype(samples_)();
    places_ = decltype(places_)();
    ascending_ = true;
  }

  uint32_t field_id() {
    auto [found, added] = fields_.try_emplace(field_, listing.fields.size());
    if (added) {
      listing.fields.push_back(field_);
      name_bytes_ += field_.size();
    }
    return found->second;
  }

  // While keys ascend, none can come back, and no table is needed.
  uint32_t sample_id(std::string_view key) {
    const uint32_t count = listing.key_starts.size() - 1;
    if (listing.entries.size() > first_entry_ && key == listing.key(listing.entries.back().sample))
      return listing.entries.back().sample;
    ascending_ = ascending_ && (count == first_sample_ || key > listing.key(count - 1));
    if (!ascending_) {
      for (; known_ < count; ++known_) samples_.emplace(listing.key(known_), known_);
      if (auto found = samples_.find(std::string(key)); found != samples_.end()) return found->second;
    }
    listing.keys.append(key);
    listing.key_starts.push_back(listing.keys.size());
    return count;
  }

  // Most shards have no link, so members enter the table of names only when one is met.
  Place target(const Member& member) {
    for (; linkable_ < listing.entries.size(); ++linkable_) {
      const auto& entry = listing.entries[linkable_];
      const auto name = std::string(listing.key(entry.sample)) + "." + listing.fields[entry.place.field];
      places_[normal_path(name)] = entry.place;
    }
    std::string_view key;
    const auto name = split_name(*member.link, key, field_) ? std::string(key) + "." + field_ : *member.link;
    auto found = places_.find(normal_path(name));
    if (found == places_.end())
      throw Damage{member.header, shown(member.name) + " is a hard link to " + shown(*member.link) +
                                      ", which is no file before it in the archive"};
    return found->second;
  }

  std::unordered_map<std::string, uint32_t> samples_, fields_;
  std::unordered_map<std::string, Place> places_;
  std::string field_;
  uint64_t archive_ = 0, name_bytes_ = 0;
  size_t first_entry_ = 0, linkable_ = 0, first_sample_ = 0, known_ = 0;
  bool ascending_ = true;
};

// A key that comes back with new fields goes on with its sample. If each that comes back repeats a field instead, the
// shard was written with repeated keys, and every run of adjacent members is a sample, as in webdataset.
Listing split_repeated_keys(Listing listing) {
  auto by_sample = [](const auto& a, const auto& b) { return a.sample < b.sample; };
  if (std::is_sorted(listing.entries.begin(), listing.entries.end(), by_sample)) return listing;
  Listing runs;
  runs.fields = listing.fields;
  std::unordered_set<uint64_t> seen;
  uint32_t samples = 0;
  for (auto entry = listing.entries.begin(); entry != listing.entries.end();) {
    const uint32_t sample = entry->sample, run = runs.key_starts.size() - 1;
    bool is_new = sample == samples;
    samples += is_new;
    for (; entry != listing.entries.end() && entry->sample == sample; ++entry) {
      is_new |= !seen.insert(uint64_t(sample) << 24 | entry->place.field).second;
      runs.entries.push_back({entry->place, run, entry->header});
    }
    if (!is_new || runs.keys.size() + listing.key(sample).size() > kMaxCount) return listing;
    runs.key_starts.push_back(runs.keys.append(listing.key(sample)).size());
  }
  return runs;
}

template <class T>
void append(std::string& bytes, const std::vector<T>& items) {
  if (!items.empty()) bytes.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
}

}  // namespace

size_t read_at(int fd, char* into, size_t count, uint64_t offset) {
  size_t done = 0;
  while (done < count) {
    const ssize_t got = pread(fd, into + done, std::min<size_t>(count - done, 1 << 30), offset + done);
    if (got < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    if (!got) break;
    if (got > 0) done += got;
  }
  return done;
}

Listing list_members(int fd, uint64_t size) {
  Window window(fd);
  Scanner scanner;
  Grouper grouper;
  for (;;) {
    const auto bytes = scanner.offset() < size ? window.at(scanner.offset(), scanner.wanted()) : std::string_view();
    if (bytes.size() < scanner.wanted()) {
      scanner.finish(size, bytes);
      return split_repeated_keys(std::move(grouper.listing));
    }
    if (const Member* member = scanner.take(bytes.data())) grouper.add(*member);
  }
}

std::string lay_out(const Listing& listing) {
  auto entries = listing.entries;
  auto by_sample = [](const auto& a, const auto& b) { return a.sample < b.sample; };
  if (!std::is_sorted(entries.begin(), entries.end(), by_sample))
    std::stable_sort(entries.begin(), entries.end(), by_sample);

  std::vector<Row> rows;
  std::vector<Place> places;
  std::vector<int64_t> last_sample(listing.fields.size(), -1);
  for (const auto& [place, sample, header] : entries) {
    if (last_sample[place.field] == sample)
      throw Damage{header, "sample " + shown(listing.key(sample)) + " has the field " +
                               shown(listing.fields[place.field]) +
                               " twice; after `tar -r` or `tar -u`, unpack and repack"};
    last_sample[place.field] = sample;
    if (sample == rows.size()) rows.push_back({uint32_t(places.size()), listing.key_starts[sample]});
    places.push_back(place);
  }
  rows.push_back({uint32_t(places.size()), uint32_t(listing.keys.size())});

  std::string names, bytes;
  std::vector<uint32_t> name_starts{0};
  for (const auto& field : listing.fields) name_starts.push_back(names.append(field).size());
  append<Head>(bytes, {{rows.size() - 1, places.size(), listing.fields.size(), listing.keys.size(), names.size()}});
  append(bytes, rows);
  append(bytes, places);
  append(bytes, name_starts);
  return bytes.append(listing.keys).append(names);
}

Index::Index(std::string_view bytes) {
  auto check = [](bool sound) {
    if (!sound) throw std::invalid_argument("the index is damaged");
  };
  check(bytes.size() >= sizeof head_ && uintptr_t(bytes.data()) % alignof(Place) == 0);
  memcpy(&head_, bytes.data(), sizeof head_);
  const auto [samples, members, fields, key_bytes, name_bytes] = head_;
  check((samples | members | fields | key_bytes | name_bytes) <= UINT32_MAX);
  check(bytes.size() == sizeof head_ + (samples + 1) * sizeof(Row) + members * sizeof(Place) +
                            (fields + 1) * sizeof(uint32_t) + key_bytes + name_bytes);
  rows_ = reinterpret_cast<const Row*>(bytes.data() + sizeof head_);
  places_ = reinterpret_cast<const Place*>(rows_ + samples + 1);
  name_starts_ = reinterpret_cast<const uint32_t*>(places_ + members);
  keys_ = reinterpret_cast<const char*>(name_starts_ + fields + 1);
  names_ = keys_ + key_bytes;
  for (size_t i = 0; i < samples; ++i)
    check(rows_[i].first_member < rows_[i + 1].first_member && rows_[i].key_start <= rows_[i + 1].key_start);
  check(rows_[samples].first_member == members && rows_[samples].key_start == key_bytes);
  for (size_t i = 0; i < members; ++i) check(places_[i].field < fields && places_[i].offset < uint64_t(1) << 62);
  check(std::is_sorted(name_starts_, name_starts_ + fields + 1) && name_starts_[fields] == name_bytes);
}

}  // namespace bl::tar
