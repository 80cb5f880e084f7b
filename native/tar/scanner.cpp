#include "scanner.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "naming.h"

namespace bl::tar {
namespace {

constexpr uint64_t kMaxSize = uint64_t(1) << 56;

uint64_t padded(uint64_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

std::string_view text(const char* field, size_t width) { return {field, strnlen(field, width)}; }

bool all_zero(std::string_view bytes) {
  return bytes.empty() || (!bytes[0] && !memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1));
}

// Octal digits, or base 256 after a first byte of 0x80.
std::optional<uint64_t> number(const char* field, size_t width) {
  uint64_t value = 0;
  if (uint8_t(field[0]) == 0x80) {
    for (size_t i = 1; i < width; ++i) {
      if (value >= kMaxSize >> 8) return {};
      value = value << 8 | uint8_t(field[i]);
    }
    return value;
  }
  size_t i = 0;
  while (i < width && field[i] == ' ') ++i;
  for (; i < width && field[i] >= '0' && field[i] <= '7'; ++i) value = value * 8 + (field[i] - '0');
  if (i < width && field[i] && field[i] != ' ') return {};
  return value;
}

std::optional<uint64_t> decimal(std::string_view digits) {
  uint64_t value = 0;
  auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size() || value >= kMaxSize) return {};
  return value;
}

template <class Byte>
int checksum(const char* block) {
  int sum = 8 * ' ';
  for (size_t i = 0; i < kBlock; ++i) sum += Byte(block[i]);
  for (size_t i = 148; i < 156; ++i) sum -= Byte(block[i]);
  return sum;
}

// What a file that does not start with a tar header seems to be, or nothing.
std::string other_kind(std::string_view start) {
  auto opens = [&](std::string_view magic) { return start.substr(0, magic.size()) == magic; };
  if (opens("version https://git-lfs")) return "a Git LFS pointer; run `git lfs pull`";
  if (opens("PK\3\4")) return "a zip file";
  if (opens("PAR1")) return "a Parquet file";
  if (opens("\x1f\x8b")) return "gzip data, so it was compressed twice";
  if (opens("\xef\xbb\xbf")) start.remove_prefix(3);
  start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  if (opens("<")) return "an HTML or XML page, such as a server's error message: " + shown(start);
  if (opens("{")) return "JSON text: " + shown(start);
  return "";
}

}  // namespace

bool is_header(const char* block) {
  auto stated = number(block + 148, 8);
  // Some old programs summed signed bytes.
  return stated && (int64_t(*stated) == checksum<uint8_t>(block) || int64_t(*stated) == checksum<int8_t>(block));
}

std::string shown(std::string_view name) {
  std::string result(name.substr(0, 120));
  std::replace_if(result.begin(), result.end(), [](uint8_t c) { return c < ' ' || c == 0x7f; }, '?');
  return "'" + result + (name.size() > 120 ? "...'" : "'");
}

const Member* Scanner::take(const char* bytes) {
  if (extension_) {
    take_extension({bytes, extension_size_});
    offset_ += padded(extension_size_);
    extension_ = 0;
    return nullptr;
  }
  if (all_zero({bytes, kBlock})) {
    if (extended_) throw Damage{offset_, "expected a header after an extended header, found zeros"};
    offset_ += kBlock;
    zeros_ += kBlock;
    if (zeros_ > kMaxZeros)
      throw Damage{offset_ - zeros_,
                   "expected a header or the end, found over 1 MiB of zeros; a part of the file is lost, "
                   "or it was packed with a blocking factor (tar -b) over 2047"};
    return nullptr;
  }
  if (zeros_ == kBlock) throw Damage{offset_ - kBlock, "expected a header or the end marker, found one block of zeros"};
  if (zeros_) {
    ++member_.archive;
    special_ = decltype(special_)();
  }
  zeros_ = 0;
  return take_header(bytes);
}

const Member* Scanner::take_header(const char* block) {
  const uint64_t header = offset_;
  if (!is_header(block)) {
    if (header) throw Damage{header, "bad checksum in a tar header; the file is damaged here"};
    std::string kind = other_kind({block, kBlock});
    throw Damage{0, kind.empty() ? "bad checksum in the first header; this is damaged, or not a tar file"
                                 : "expected a tar file, found " + kind};
  }
  auto size = number(block + 124, 12);
  if (!size) throw Damage{header, "the size in a tar header is not a valid number"};
  offset_ += kBlock;

  const char type = block[156];
  if (type == 'x' || type == 'X' || type == 'g' || type == 'L' || type == 'K') {
    if (*size > kMaxExtendedHeader)
      throw Damage{header, "an extended header has " + std::to_string(*size) + " bytes; the limit is 1 MiB"};
    extension_size_ = *size;
    extension_ = *size ? type : 0;
    extended_ |= type != 'g';
    return nullptr;
  }

  member_.name.clear();
  if (name_) {
    member_.name = *name_;
  } else {
    // GNU headers, whose magic has a space there, keep other things where ustar has the prefix.
    if (!memcmp(block + 257, "ustar", 6) && block[345]) member_.name.append(text(block + 345, 155)).push_back('/');
    member_.name.append(text(block, 100));
  }
  if (type == 'S') throw Damage{header, shown(member_.name) + " is a sparse member; repack without --sparse"};
  if (type == 'M') throw Damage{header, shown(member_.name) + " continues from another volume; repack as one archive"};
  member_.link.reset();
  if (type == '1') member_.link = link_ ? *link_ : std::string(text(block + 157, 100));
  member_.header = header;
  member_.offset = offset_;
  member_.size = type >= '1' && type <= '6' ? 0 : size_.value_or(*size);
  offset_ += padded(member_.size);
  name_.reset();
  link_.reset();
  size_.reset();
  extended_ = false;
  // A hard link to a symbolic link is one itself, and is passed over like it.
  if ((type >= '2' && type <= '6' && type != '5') ||
      (member_.link && !special_.empty() && special_.count(path_hash(*member_.link)))) {
    special_.insert(path_hash(member_.name));
    return nullptr;
  }
  if (!special_.empty()) special_.erase(path_hash(member_.name));
  return type == '0' || type == '1' || type == '7' || !type ? &member_ : nullptr;
}

void Scanner::take_extension(std::string_view bytes) {
  if (extension_ == 'L') name_ = text(bytes.data(), bytes.size());
  else if (extension_ == 'K') link_ = text(bytes.data(), bytes.size());
  else if (extension_ != 'g') take_pax(bytes);
}

// Each record is "LENGTH key=value\n".
void Scanner::take_pax(std::string_view records) {
  while (!all_zero(records)) {
    const size_t space = records.find(' '), equals = records.find('=');
    const size_t length = decimal(records.substr(0, space)).value_or(0);
    if (length > records.size() || space >= equals || equals >= length || records[length - 1] != '\n')
      throw Damage{offset_, "a pax header is malformed"};
    const auto key = records.substr(space + 1, equals - space - 1);
    const auto value = records.substr(equals + 1, length - equals - 2);
    if (key == "path" && !value.empty()) name_ = value;
    if (key == "linkpath" && !value.empty()) link_ = value;
    if (key == "size" && !(size_ = decimal(value)))
      throw Damage{offset_, "the size in a pax header is not a valid number"};
    if (key.substr(0, 11) == "GNU.sparse.") throw Damage{offset_, "a member is sparse; repack without --sparse"};
    records.remove_prefix(length);
  }
}

void Scanner::finish(uint64_t size, std::string_view tail) const {
  if (!size) throw Damage{0, "expected a tar file, found an empty file"};
  if (zeros_ >= 2 * kBlock && all_zero(tail)) return;
  if (std::string kind = offset_ ? "" : other_kind(tail); !kind.empty())
    throw Damage{0, "expected a tar file, found " + kind};
  std::string where = "inside a header";
  if (!offset_) where += ", or is not a tar file";
  else if (size < offset_ && member_.offset + padded(member_.size) == offset_) where = "inside " + shown(member_.name);
  else if (size >= offset_ && !extended_ && all_zero(tail)) where = "before its end-of-archive marker";
  throw Damage{size, "the file is cut off " + where};
}

}  // namespace bl::tar
