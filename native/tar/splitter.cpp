// Turns the bytes of a tar file, in pieces of any size, into sample dicts.
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "scanner.h"
#include "text.h"

namespace bl::tar {
namespace {

constexpr size_t kFirstAllocation = 64 << 20;  // a header's word is not taken for more than this
constexpr size_t kKeptForLinks = 16 << 20, kSmall = 4 << 10;

class Splitter {
 public:
  Splitter(nb::object url, nb::object read_again) : url_(std::move(url)), read_again_(std::move(read_again)) {}

  // Appends the samples that this piece completes, also when it then throws.
  void feed(nb::handle piece, nb::list samples) {
    Buffer buffer(piece);
    std::string_view rest = buffer.bytes();
    auto next = [&](uint64_t most) {
      auto part = rest.substr(0, std::min<uint64_t>(most, rest.size()));
      rest.remove_prefix(part.size());
      position_ += part.size();
      return part;
    };
    while (!rest.empty()) {
      if (value_) {
        fill(next(member_->size - filled_));
      } else if (position_ < scanner_.offset()) {
        next(scanner_.offset() - position_);
      } else {
        auto bytes = next(scanner_.wanted() - partial_.size());
        if (bytes.size() < scanner_.wanted()) bytes = partial_.append(bytes);
        if (bytes.size() < scanner_.wanted()) return;
        member_ = scanner_.take(bytes.data());
        partial_.clear();
        if (member_) begin(samples);
      }
    }
  }

  void finish(nb::list samples) {
    scanner_.finish(position_, partial_);
    close_sample(samples);
  }

 private:
  struct Earlier {
    uint64_t offset, size;
    nb::object value;  // if it was kept
  };

  static size_t hash(std::string_view text) { return std::hash<std::string_view>()(text); }

  void close_sample(nb::list& samples) {
    if (scattered_) {
      // The samples at hand lack fields, and this error explains more than theirs would.
      samples.clear();
      throw Damage{*scattered_,
                   "the members of sample " + shown(key_) + " are not adjacent, which a stream needs. "
                   "Repack with `tar --sort=name -cf new.tar folder`, or read it with batchline.Shards"};
    }
    if (sample_) samples.append(sample_);
    sample_.reset();
  }

  void begin(nb::list& samples) {
    if (member_->archive != archive_) {
      close_sample(samples);
      archive_ = member_->archive;
      keys_ = decltype(keys_)();
      earlier_ = decltype(earlier_)();
      kept_[0] = kept_[1] = 0;
    }
    if (member_->link == member_->name) return;  // tar was given the file twice
    std::string_view key;
    name_.reset();
    if (split_name(member_->name, key, field_)) {
      if (!sample_ || key != key_) open_sample(key, samples);
      if (scattered_ && earlier_.count(path_hash(member_->name))) scattered_.reset();
      name_ = field_name();
      if (PyDict_Contains(sample_.ptr(), name_.ptr()))
        throw Damage{member_->header, "sample " + shown(key) + " has the field " + shown(field_) + " twice"};
    }
    if (member_->link) return follow_link();
    if (!name_ && member_->size > kSmall) {
      earlier_[path_hash(member_->name)] = {member_->offset, member_->size, {}};
      return;
    }
    filled_ = 0;
    value_ = blank_bytes(std::min<uint64_t>(member_->size, kFirstAllocation));
    if (!member_->size) fill("");
  }

  void open_sample(std::string_view key, nb::list& samples) {
    close_sample(samples);
    if (!keys_.insert(hash(key)).second) scattered_ = member_->header;
    key_ = key;
    sample_ = nb::dict();
    sample_[key_name_] = to_str(key);
    sample_[url_name_] = url_;
  }

  nb::object field_name() {
    if (auto found = names_.find(field_); found != names_.end()) return found->second;
    if (names_.size() > 1000) names_.clear();
    return names_[field_] = to_str(lowered(field_));
  }

  void fill(std::string_view part) {
    if (filled_ + part.size() > size_t(PyBytes_GET_SIZE(value_.ptr()))) {
      PyObject* grown = value_.release().ptr();
      _PyBytes_Resize(&grown, std::min<uint64_t>(member_->size, 2 * (filled_ + part.size())));
      value_ = owned(grown);
    }
    memcpy(PyBytes_AS_STRING(value_.ptr()) + filled_, part.data(), part.size());
    filled_ += part.size();
    if (filled_ < member_->size) return;
    nb::object value = std::move(value_);
    if (name_) sample_[name_] = value;
    // Small members have their own allowance, so that labels can be linked to among photos.
    const bool keep = read_again_.is_none() && (kept_[filled_ <= kSmall] += filled_ + 64) <= kKeptForLinks;
    earlier_[path_hash(member_->name)] = {member_->offset, member_->size, keep ? value : nb::object()};
  }

  void follow_link() {
    auto refuse = [&](const char* why) {
      return Damage{member_->header, shown(member_->name) + " is a hard link to " + shown(*member_->link) + why};
    };
    auto found = earlier_.find(path_hash(*member_->link));
    if (found == earlier_.end()) throw refuse(", which is no file before it in the archive");
    const Earlier target = found->second;
    earlier_[path_hash(member_->name)] = target;
    if (!name_) return;
    if (!target.value && read_again_.is_none())
      throw refuse(", which this stream could not keep. Repack with `tar --hard-dereference`, or read it with "
                   "batchline.Shards");
    sample_[name_] = target.value ? target.value : read_again_(target.offset, target.size);
  }

  const nb::object url_, read_again_, key_name_ = nb::str("__key__"), url_name_ = nb::str("__url__");
  Scanner scanner_;
  const Member* member_ = nullptr;
  uint64_t position_ = 0, filled_ = 0, archive_ = 0, kept_[2] = {0, 0};
  // Where a key came back, until it repeats a field. Then it is a new sample, and not the rest of the earlier one.
  std::optional<uint64_t> scattered_;
  std::string partial_, key_, field_;
  nb::object sample_, name_, value_;
  std::unordered_map<std::string, nb::object> names_;
  // By hash, so that the memory for a huge archive does not depend on the length of its names.
  std::unordered_set<size_t> keys_;
  std::unordered_map<size_t, Earlier> earlier_;
};

}  // namespace

void bind_splitter(nb::module_& module) {
  nb::class_<Splitter>(module, "Splitter")
      .def(nb::init<nb::object, nb::object>(), nb::arg("url"), nb::arg("read_again").none())
      .def("feed", &Splitter::feed, nb::lock_self())
      .def("finish", &Splitter::finish, nb::lock_self());
}

}  // namespace bl::tar
