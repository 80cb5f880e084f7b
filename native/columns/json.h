// JSON Lines in two passes: a survey finds the columns' types, and a builder then fills the columns.
// Arrow's own reader refuses a whole block for one line, and its versions disagree on NaN and on long integers.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <vector>

#include "json_lexer.h"

namespace bl::json {

// Finds a record's members by key. Rows mostly have their keys in one order, so the likely one is tried first.
template <class Member>
struct Members {
  std::vector<Member*> in_order;
  std::map<std::string_view, Member*> by_key;

  void add(Member* member) { in_order.push_back(by_key[member->key] = member); }

  Member* find(std::string_view key, size_t likely) const {
    if (likely < in_order.size() && in_order[likely]->key == key) return in_order[likely];
    const auto found = by_key.find(key);
    return found == by_key.end() ? nullptr : found->second;
  }
};

struct Fault {
  int64_t row, line;
  std::string why;
};

class Survey {
 public:
  // kNegative is counted beside kInteger. kUnsigned is past int64, and within uint64.
  enum Kind { kNull, kBoolean, kInteger, kNegative, kUnsigned, kFloat, kString, kList, kObject, kKinds };

  // All the values at one path of keys.
  struct Node {
    std::string key;
    std::array<int64_t, kKinds> counts{};
    int64_t bytes = 0;
    Node* items = nullptr;
    Members<Node> members;
    size_t descendants = 0;  // of the root, its columns; of a column, the nodes beneath it
    bool crowded = false;    // there were more than are counted
  };

  Survey() = default;
  Survey(const Survey&) = delete;  // its nodes point at one another

  // Gives the number of rows and of lines.
  std::pair<int64_t, int64_t> add(std::string_view text);
  const Node& root() const { return nodes_.front(); }
  Fault first_fault{0, 0, ""};

 private:
  bool value(Lexer& lexer, Node* node, Node* column, int depth);
  Node* add_node(Node* owner);
  bool count(int64_t& counter, int64_t amount = 1);

  std::deque<Node> nodes_{1};
  std::vector<std::pair<int64_t*, int64_t>> added_;  // by the present line, to be taken back if it is bad
  int64_t lines_ = 0;
};

// One column as it grows, laid out as in Arrow, but with a byte for each boolean and for each entry of `valid`.
struct Column {
  // kWhole and kFlag are integers and booleans that are kept as floats, and kSource is any value as it is written.
  enum Type { kNull, kBoolean, kInt64, kUint64, kFloat, kWhole, kFlag, kString, kSource, kList, kRecord };

  std::string key, path;
  Type type;
  std::string valid, data;
  std::vector<int64_t> offsets{0};
  Members<Column> members;  // a list has one

  bool add(Lexer& lexer, int depth);
  // Drops the rows past `rows`, or adds nulls up to it.
  void resize(size_t rows);

 private:
  bool add_value(Lexer& lexer, int depth);
  bool add_number(Lexer& lexer);
  bool refuse(Lexer& lexer, int depth) const;
};

// Adds the sound rows to `root`, and gives the number of rows and of lines.
std::pair<int64_t, int64_t> build(std::string_view text, Column& root, std::vector<Fault>& faults);

}  // namespace bl::json
