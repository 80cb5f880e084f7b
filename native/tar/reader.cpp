// Reads samples of many shards by their index in the whole dataset: as raw dicts, or straight into a batch's columns.
#include <nanobind/ndarray.h>

#include <charconv>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "nogil.h"
#include "shard.h"
#include "text.h"

namespace bl::tar {
namespace {

using Indices = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// One member, and where its bytes go.
struct Copy {
  enum Kind { kBytes, kInteger } kind;
  Place place;
  char* into;
  std::string_view header = {};  // must come first, and is not copied
};

struct Sample {
  Shard* shard;
  size_t row, first_copy = 0, end_copy = 0;
};

// Only the plainest spelling; Python judges any other.
bool parse_integer(std::string_view text, char* into) {
  while (!text.empty() && (text.back() == '\n' || text.back() == '\r')) text.remove_suffix(1);
  int64_t value = 0;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  memcpy(into, &value, sizeof value);
  return error == std::errc() && end == text.data() + text.size();
}

// The reads of one call. It is made with the GIL, and run without.
struct Plan {
  std::vector<std::shared_ptr<Shard>> held;
  std::vector<Sample> samples;
  std::vector<Copy> copies;

  void add(Sample& sample, const Copy& copy) {
    if (sample.first_copy == sample.end_copy) sample.first_copy = copies.size();
    copies.push_back(copy);
    sample.end_copy = copies.size();
  }

  nb::object add_bytes(Sample& sample, const Place& place) {
    if (!sample.shard->holds(place)) throw Unreadable{sample.shard->number(), 0};
    nb::object bytes = blank_bytes(place.size);
    add(sample, {Copy::kBytes, place, PyBytes_AS_STRING(bytes.ptr())});
    return bytes;
  }

  // False if a member is not what its column expects.
  bool run() {
    NoGil unlocked;
    std::sort(samples.begin(), samples.end(),
              [](const Sample& a, const Sample& b) { return std::tie(a.shard, a.row) < std::tie(b.shard, b.row); });
    for (const Sample& sample : samples)
      for (size_t c = sample.first_copy; c < sample.end_copy; ++c) sample.shard->prefetch(copies[c].place, 1);
    std::optional<Shard::Open> file;
    for (size_t i = 0; i < samples.size(); ++i) {
      if (!i || samples[i].shard != samples[i - 1].shard) file.emplace(*samples[i].shard);
      const Sample& soon = samples[std::min(i + 3, samples.size() - 1)];
      for (size_t c = soon.first_copy; c < soon.end_copy; ++c) soon.shard->prefetch(copies[c].place, 1024);
      if (!read(*file, copies.data() + samples[i].first_copy, copies.data() + samples[i].end_copy)) return false;
    }
    return true;
  }

  static bool read(const Shard::Open& file, const Copy* first, const Copy* end) {
    char span[kSmallRead];
    uint64_t low = UINT64_MAX, high = 0;
    for (auto copy = first; copy != end; ++copy) {
      low = std::min(low, copy->place.offset);
      high = std::max<uint64_t>(high, copy->place.offset + copy->place.size);
    }
    const bool together = !file.mapped() && first != end && high - low <= kSmallRead;
    if (together) file.read(span, high - low, low);
    for (auto copy = first; copy != end; ++copy) {
      const size_t size = copy->place.size, skip = copy->header.size();
      const size_t inspected = copy->kind == Copy::kInteger ? size : skip;
      if (inspected > kSmallRead) return false;
      if (!together) file.read(span, inspected, copy->place.offset);
      const char* bytes = together ? span + (copy->place.offset - low) : span;
      if (copy->kind == Copy::kInteger) {
        if (!parse_integer({bytes, size}, copy->into)) return false;
      } else if (std::string_view(bytes, skip) != copy->header) {
        return false;
      } else if (together) {
        std::copy(bytes + skip, bytes + size, copy->into);
      } else {
        file.read(copy->into, size - skip, copy->place.offset + skip);
      }
    }
    return true;
  }
};

// Field names, of which a sample's first is taken.
struct Choice {
  std::vector<std::string> names;
  std::vector<nb::object> objects;

  explicit Choice(nb::handle alternatives) {
    for (nb::handle name : alternatives) {
      names.push_back(from_str(name));
      objects.push_back(nb::borrow(name));
    }
  }

  std::pair<const Place*, nb::handle> find(const Sample& sample) const {
    const Index& index = sample.shard->index();
    for (size_t i = 0; i < names.size(); ++i)
      for (auto place = index.begin(sample.row); place != index.end(sample.row); ++place)
        if (index.field(place->field) == names[i]) return {place, objects[i]};
    return {nullptr, {}};
  }
};

// `into` is a list that takes bytes, or an array with a row for each sample: an int64 if there is no `header`.
struct Column {
  Choice choice;
  nb::object into, header;
  std::optional<Buffer> rows, header_bytes;
  size_t row_bytes = 0;

  Column(nb::handle spec, size_t count) : choice(spec[0]), into(spec[1]), header(spec[2]) {
    if (nb::isinstance<nb::list>(into)) return;
    row_bytes = rows.emplace(into, PyBUF_WRITABLE).size() / count;
    if (!header.is_none()) header_bytes.emplace(header);
    else if (row_bytes != sizeof(int64_t)) throw nb::value_error("a column of integers must be int64");
  }
};

// A call shares the shards that it reads, so they may be detached meanwhile.
class Reader {
 public:
  explicit Reader(Indices starts) : starts_(starts.data(), starts.data() + starts.size()) {
    if (starts_.empty() || starts_[0] || !std::is_sorted(starts_.begin(), starts_.end()))
      throw nb::value_error("starts must ascend from 0");
  }

  // `index` is a descriptor to map, or bytes to copy.
  void attach(int64_t number, nb::object url, nb::bytes path, nb::handle index, size_t start, int64_t size,
              int64_t mtime, bool cached) {
    auto memory = nb::isinstance<nb::int_>(index) ? std::make_unique<Memory>(nb::cast<int>(index))
                                                  : std::make_unique<Memory>(Buffer(index).bytes());
    auto shard = std::make_shared<Shard>(number, std::string(path.c_str(), path.size()), std::move(memory), start, size,
                                         mtime, cached);
    if (int64_t(shard->index().samples()) != starts_.at(number + 1) - starts_.at(number))
      throw nb::value_error("the index has another number of samples");
    const std::lock_guard lock(mutex_);
    shards_[number] = {shard, url};
  }

  void detach(int64_t number) {
    const std::lock_guard lock(mutex_);
    shards_.erase(number);
  }

  nb::tuple names(int64_t index) const {
    Plan plan = locate(&index, 1);
    const Sample& sample = plan.samples[0];
    const Index& table = sample.shard->index();
    nb::list fields;
    for (auto place = table.begin(sample.row); place != table.end(sample.row); ++place)
      fields.append(to_str(table.field(place->field)));
    return nb::make_tuple(to_str(table.key(sample.row)), fields);
  }

  nb::tuple origins(Indices indices) const {
    nb::list keys, urls;
    const Plan plan = locate(indices.data(), indices.size());
    for (const Sample& sample : plan.samples) {
      keys.append(to_str(sample.shard->index().key(sample.row)));
      urls.append(url(sample));
    }
    return nb::make_tuple(keys, urls);
  }

  nb::list samples(nb::list indices, nb::handle wanted) const {
    std::vector<int64_t> numbers;
    for (nb::handle index : indices) numbers.push_back(nb::cast<int64_t>(index));
    Plan plan = locate(numbers.data(), numbers.size());
    std::vector<Choice> choices;
    if (!wanted.is_none())
      for (nb::handle alternatives : wanted) choices.emplace_back(alternatives);
    std::vector<nb::object> values;  // a dict would let go of one that is chosen twice
    nb::list result;
    for (Sample& sample : plan.samples) {
      const Index& index = sample.shard->index();
      nb::dict fields;
      fields[key_name_] = to_str(index.key(sample.row));
      fields[url_name_] = url(sample);
      auto take = [&](const Place& place, nb::handle name) {
        fields[name] = values.emplace_back(plan.add_bytes(sample, place));
      };
      if (wanted.is_none())
        for (auto place = index.begin(sample.row); place != index.end(sample.row); ++place)
          take(*place, to_str(index.field(place->field)));
      for (const Choice& choice : choices)
        if (auto [place, name] = choice.find(sample); place) take(*place, name);
      result.append(fields);
    }
    plan.run();
    return result;
  }

  bool fill(Indices indices, nb::list specs, bool whole, bool ordered) const {
    if (!indices.size()) return false;
    Plan plan = locate(indices.data(), indices.size());
    std::deque<Column> columns;
    for (nb::handle spec : specs) columns.emplace_back(spec, indices.size());
    plan.copies.reserve(indices.size() * columns.size());
    for (size_t slot = 0; slot < plan.samples.size(); ++slot) {
      Sample& sample = plan.samples[slot];
      const Index& index = sample.shard->index();
      if (whole && size_t(index.end(sample.row) - index.begin(sample.row)) != columns.size()) return false;
      const Place* next = index.begin(sample.row);
      for (Column& column : columns) {
        const Place* place = column.choice.find(sample).first;
        if (!place || (ordered && place != next++)) return false;
        if (!column.rows) {
          nb::borrow<nb::list>(column.into).append(plan.add_bytes(sample, *place));
          continue;
        }
        char* row = column.rows->data() + slot * column.row_bytes;
        if (!column.header_bytes) plan.add(sample, {Copy::kInteger, *place, row});
        else if (place->size != column.header_bytes->size() + column.row_bytes) return false;
        else plan.add(sample, {Copy::kBytes, *place, row, column.header_bytes->bytes()});
      }
    }
    return plan.run();
  }

 private:
  nb::object url(const Sample& sample) const {
    const std::lock_guard lock(mutex_);
    auto found = shards_.find(sample.shard->number());
    if (found == shards_.end()) throw Unreadable{sample.shard->number(), ENOENT};
    return found->second.second;
  }

  Plan locate(const int64_t* indices, size_t count) const {
    Plan plan;
    plan.samples.reserve(count);
    plan.held.reserve(count);
    std::unique_lock lock(mutex_);
    for (size_t i = 0; i < count; ++i) {
      if (indices[i] < 0 || indices[i] >= starts_.back()) throw nb::index_error("a sample's index is out of range");
      const int64_t number = std::upper_bound(starts_.begin(), starts_.end(), indices[i]) - starts_.begin() - 1;
      auto found = shards_.find(number);
      if (found == shards_.end()) throw Unreadable{number, ENOENT};
      plan.held.push_back(found->second.first);
      plan.samples.push_back({found->second.first.get(), size_t(indices[i] - starts_[number])});
    }
    lock.unlock();
    // A shuffled batch misses the CPU's caches at every step; in loops of their own the misses overlap.
    for (const Sample& sample : plan.samples) sample.shard->index().prefetch(sample.row);
    for (const Sample& sample : plan.samples) __builtin_prefetch(sample.shard->index().begin(sample.row));
    return plan;
  }

  const std::vector<int64_t> starts_;
  const nb::object key_name_ = nb::str("__key__"), url_name_ = nb::str("__url__");
  std::unordered_map<int64_t, std::pair<std::shared_ptr<Shard>, nb::object>> shards_;
  // For `shards_`. Its holder runs no Python code. A fork waits for such threads, so no child finds it locked.
  mutable std::mutex mutex_;
};

}  // namespace

void bind_reader(nb::module_& module) {
  nb::class_<Reader>(module, "Reader")
      .def(nb::init<Indices>())
      .def("attach", &Reader::attach)
      .def("detach", &Reader::detach)
      .def("names", &Reader::names)
      .def("origins", &Reader::origins)
      .def("samples", &Reader::samples, nb::arg("indices"), nb::arg("wanted").none())
      .def("fill", &Reader::fill, nb::arg("indices"), nb::arg("columns"), nb::arg("whole"), nb::arg("ordered") = false);
}

}  // namespace bl::tar
