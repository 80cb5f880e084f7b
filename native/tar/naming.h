// WebDataset's rule for which sample and field a member's name stands for.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <string_view>

namespace bl::tar {

// Splits at the first dot of the file name, and lowers the field's ASCII letters. False for a member that belongs to
// no sample: no dot, a hidden file (macOS leaves ._x and .DS_Store), or under a top-level __x__.
inline bool split_name(std::string_view name, std::string_view& key, std::string& field) {
  const size_t start = name.rfind('/') + 1, dot = name.find('.', start);
  if (dot == name.npos || dot == start) return false;
  std::string_view top = name.substr(name.substr(0, 2) == "./" ? 2 : 0);
  top = top.substr(0, top.find('/'));
  if (top.size() >= 4 && top.substr(0, 2) == "__" && top.substr(top.size() - 2) == "__") return false;
  key = name.substr(0, dot);
  field = name.substr(dot + 1);
  for (char& c : field)
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  return field != "__key__" && field != "__url__";
}

// A link names its target as a path, so "./a", "d/../a" and "a" are one member, as they are to Python's tarfile.
inline bool is_normal_path(std::string_view name) {
  return name.find("./") == name.npos && name.find("//") == name.npos;
}

inline std::string normal_path(std::string_view name) {
  while (name.substr(0, 2) == "./" && name.substr(2, 1) != "/") name.remove_prefix(2);
  return is_normal_path(name) ? std::string(name) : std::filesystem::path(name).lexically_normal().string();
}

inline size_t path_hash(std::string_view name) {
  return is_normal_path(name) ? std::hash<std::string_view>()(name) : std::hash<std::string>()(normal_path(name));
}

inline bool is_ascii(std::string_view text) {
  return std::none_of(text.begin(), text.end(), [](char c) { return c & 0x80; });
}

}  // namespace bl::tar
