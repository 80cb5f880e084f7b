// TFRecord files: records with checksums, each a tf.train.Example, which is a protocol buffer of named lists.
#include <nanobind/nanobind.h>

#include <array>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "nogil.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

namespace nb = nanobind;

namespace bl {
namespace {

using Bytes = std::string_view;

constexpr size_t kHead = 12, kTail = 4;  // a length and its checksum; the content's checksum
enum Kind { kNone, kBytes, kFloats, kIntegers };
enum Wire { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

template <class T>
T load(const char* at) {
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

#if defined(__x86_64__)
__attribute__((target("sse4.2"))) uint32_t add_words(uint32_t crc, Bytes& data) {
  for (; data.size() >= 8; data.remove_prefix(8)) crc = _mm_crc32_u64(crc, load<uint64_t>(data.data()));
  return crc;
}
#endif

// CRC-32C, rotated and offset as the format asks.
uint32_t checksum(Bytes data) {
  static const auto table = [] {
    std::array<uint32_t, 256> result;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      result[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) result[byte] = result[byte] >> 1 ^ (result[byte] & 1 ? 0x82F63B78 : 0);
    }
    return result;
  }();
  uint32_t crc = ~0u;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) crc = add_words(crc, data);
#endif
  for (char byte : data) crc = crc >> 8 ^ table[uint8_t(crc ^ byte)];
  return (~crc >> 15 | ~crc << 17) + 0xA282EAD8;
}

// The length of the record that starts here, or -1 if that fails its checksum.
int64_t record_length(Bytes data) {
  if (data.size() < kHead || checksum(data.substr(0, 8)) != load<uint32_t>(data.data() + 8)) return -1;
  return std::min<uint64_t>(load<uint64_t>(data.data()), INT64_MAX);
}

struct Fault {
  const char* text;
};

void expect(bool sound) {
  if (!sound) throw Fault{"it is not a tf.train.Example"};
}

uint64_t take_varint(Bytes& data) {
  for (uint64_t value = 0, shift = 0;; shift += 7) {
    expect(!data.empty() && shift < 64);
    const uint8_t byte = data[0];
    data.remove_prefix(1);
    value |= uint64_t(byte & 127) << shift;
    if (byte < 128) return value;
  }
}

// Calls visit(number, wire type, content) for each field of a message.
template <class Visit>
void for_fields(Bytes data, Visit visit) {
  while (!data.empty()) {
    const uint64_t tag = take_varint(data), wire = tag & 7;
    uint64_t size = wire == kSized ? take_varint(data) : wire == kFixed32 ? 4 : 8;
    if (Bytes rest = data; wire == kVarint) size = (take_varint(rest), data.size() - rest.size());
    expect((wire <= kSized || wire == kFixed32) && size <= data.size());
    visit(tag >> 3, wire, data.substr(0, size));
    data.remove_prefix(size);
  }
}

// Calls add(bytes) for each value of a Feature, and gives their kind. Numbers may be packed or not.
template <class Add>
Kind for_values(Bytes feature, Add add) {
  Kind kind = kNone;
  for_fields(feature, [&](uint64_t number, uint64_t wire, Bytes list) {
    expect(wire == kSized && number >= kBytes && number <= kIntegers && (kind == kNone || kind == number));
    kind = Kind(number);
    for_fields(list, [&](uint64_t number, uint64_t wire, Bytes values) {
      expect(number == 1 && (wire == kSized || (kind != kBytes && wire == (kind == kFloats ? kFixed32 : kVarint))));
      expect(kind != kFloats || values.size() % 4 == 0);
      if (kind != kIntegers) return add(kind, values);
      while (!values.empty()) {
        const uint64_t value = take_varint(values);
        add(kind, Bytes(reinterpret_cast<const char*>(&value), 8));
      }
    });
  });
  return kind;
}

// One feature, in the rows that have it.
struct Column {
  std::vector<int64_t> rows, counts, ends{0};  // `ends` are those of strings within `values`
  std::string values;
  int kinds = 0, declared = 0;  // a bit for each kind of list that has values, and that is seen at all

  void add(int64_t row, Bytes feature) {
    if (!rows.empty() && rows.back() == row) return;
    int64_t count = 0;
    const Kind found = for_values(feature, [&](Kind kind, Bytes bytes) {
      values += bytes;
      count += kind == kFloats ? bytes.size() / 4 : 1;
      if (kind == kBytes) ends.push_back(values.size());
    });
    if (found == kNone) return;
    rows.push_back(row);
    counts.push_back(count);
    declared |= 1 << found;
    if (count) kinds |= 1 << found;
  }
};

using Entries = std::vector<std::pair<Bytes, Bytes>>;

// Checks the whole of an Example, so that a bad one leaves nothing in any column.
void find_features(Bytes record, Entries& entries) {
  entries.clear();
  for_fields(record, [&](uint64_t number, uint64_t wire, Bytes features) {
    if (number == 2 && wire == kSized) throw Fault{"it is a SequenceExample, and only tf.train.Example is read"};
    expect(number == 1 && wire == kSized);
    for_fields(features, [&](uint64_t number, uint64_t wire, Bytes entry) {
      expect(number == 1 && wire == kSized);
      auto& found = entries.emplace_back();
      for_fields(entry, [&](uint64_t number, uint64_t wire, Bytes content) {
        expect(wire == kSized && (number == 1 || number == 2));
        (number == 1 ? found.first : found.second) = content;
      });
      for_values(found.second, [](Kind, Bytes) {});
    });
  });
}

template <class Vector>
nb::bytes as_bytes(const Vector& items) {
  return nb::bytes(items.data(), items.size() * sizeof items[0]);
}

nb::tuple parse_examples(nb::bytes content, size_t most_features) {
  Bytes rest(content.c_str(), content.size());
  std::map<Bytes, Column> columns;
  std::vector<std::pair<int64_t, const char*>> faults;
  int64_t rows = 0;
  {
    NoGil unlocked;
    Entries entries;
    for (int64_t length; (length = record_length(rest)) >= 0 && kHead + length + kTail <= rest.size();) {
      const Bytes record = rest.substr(kHead, length);
      try {
        if (checksum(record) != load<uint32_t>(record.data() + length)) throw Fault{"it fails its checksum"};
        find_features(record, entries);
        // Of two features with one name, the last counts.
        for (auto entry = entries.rbegin(); entry != entries.rend() && columns.size() <= most_features; ++entry)
          columns[entry->first].add(rows, entry->second);
        ++rows;
      } catch (const Fault& fault) {
        faults.emplace_back(rows + faults.size(), fault.text);
      }
      rest.remove_prefix(kHead + length + kTail);
    }
  }
  nb::dict features, messages;
  for (const auto& [name, column] : columns)
    features[as_bytes(name)] = nb::make_tuple(column.kinds, column.declared, as_bytes(column.rows),
                                              as_bytes(column.counts), as_bytes(column.ends), as_bytes(column.values));
  for (const auto& [record, text] : faults) messages[nb::int_(record)] = text;
  return nb::make_tuple(content.size() - rest.size(), rows, features, messages);
}

}  // namespace

void bind_tfrecord(nb::module_& module) {
  module.def("record_length", [](nb::bytes start) { return record_length({start.c_str(), start.size()}); });
  module.def("parse_examples", parse_examples);
}

}  // namespace bl
