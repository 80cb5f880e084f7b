#include <charconv>

#include "json.h"

namespace bl::json {

constexpr size_t kMostNodes = 4096;  // the keys of a file, and those within one column

template <class Integer>
static bool fits(std::string_view text) {
  Integer value;
  return std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc();
}

std::pair<int64_t, int64_t> Survey::add(std::string_view text) {
  int64_t rows = 0;
  const int64_t lines = each_line(text, [&](int64_t number, std::string_view line) {
    ++rows;
    added_.clear();
    Lexer lexer(line);
    if (lexer.row([&] { return value(lexer, &nodes_.front(), nullptr, 0); })) return;
    for (auto [counter, amount] : added_) *counter -= amount;
    if (first_fault.why.empty()) first_fault = {0, lines_ + number, lexer.fault()};
  });
  lines_ += lines;
  return {rows, lines};
}

bool Survey::value(Lexer& lexer, Node* node, Node* column, int depth) {
  if (!node) return lexer.skip(depth);
  auto& counts = node->counts;
  size_t place = 0;
  const auto member = [&](std::string_view key) {
    Node* found = node->members.find(key, place++);
    if (!found && (found = add_node(column ? column : node))) {
      found->key = key;
      node->members.add(found);
    }
    const char* start = lexer.position();
    if (!value(lexer, found, column ? column : found, depth + 1)) return false;
    return column || !found || count(found->bytes, lexer.position() - start);
  };
  switch (lexer.next()) {
    case '{': return lexer.object(depth, member) && count(counts[kObject]);
    case '[':
      if (!node->items) node->items = add_node(column);
      return lexer.list(depth, [&] { return value(lexer, node->items, column, depth + 1); }) && count(counts[kList]);
    case '"': return lexer.skip(depth) && count(counts[kString]);
    case 'n': return lexer.skip(depth) && count(counts[kNull]);
    case 't':
    case 'f': return lexer.skip(depth) && count(counts[kBoolean]);
  }
  Lexer::Number number;
  if (!lexer.number(number)) return false;
  if (!number.whole) return count(counts[kFloat]);
  if (number.text[0] == '-') count(counts[kNegative]);
  const bool is_unsigned = number.text.size() > 18 && !fits<int64_t>(number.text) && fits<uint64_t>(number.text);
  return count(counts[is_unsigned ? kUnsigned : kInteger]);
}

Survey::Node* Survey::add_node(Node* owner) {
  owner->crowded |= owner->descendants == kMostNodes;
  return owner->crowded ? nullptr : (++owner->descendants, &nodes_.emplace_back());
}

bool Survey::count(int64_t& counter, int64_t amount) {
  counter += amount;
  if (!added_.empty() && added_.back().first == &counter)
    added_.back().second += amount;
  else
    added_.emplace_back(&counter, amount);
  return true;
}

}  // namespace bl::json
