// The tokens of one line of JSON, and the lines of a text.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace bl::json {

constexpr int kMostDepth = 32;

bool is_utf8(std::string_view text);

// Every method that returns a bool returns false for a bad line, and `fault` then says why.
class Lexer {
 public:
  struct Number {
    std::string_view text;
    bool whole;
  };

  explicit Lexer(std::string_view line) : at_(line.data()), end_(at_ + line.size()) {}

  // The next character that is not a space, or 0 at the end.
  char next();
  const char* position() const { return at_; }
  bool take(char c) { return next() == c && ++at_; }
  bool take(std::string_view word);
  bool number(Number& found);
  // With `text`, its content is added there, which must be Unicode.
  bool string(std::string* text);
  bool skip(int depth);

  // Calls `member(key)` with the lexer at each value. The key lasts until the next is read.
  template <class Member>
  bool object(int depth, const Member& member) {
    if (depth >= kMostDepth) return fail(kTooDeep);
    if (!take('{')) return false;
    if (take('}')) return true;
    do {
      key_.clear();
      if (next() != '"' || !string(&key_) || !take(':') || !member(std::string_view(key_))) return false;
    } while (take(','));
    return take('}');
  }

  template <class Item>
  bool list(int depth, const Item& item) {
    if (depth >= kMostDepth) return fail(kTooDeep);
    if (!take('[')) return false;
    if (take(']')) return true;
    do {
      if (!item()) return false;
    } while (take(','));
    return take(']');
  }

  // A whole line, which `read` must take as one object.
  template <class Read>
  bool row(const Read& read) {
    if (next() != '{') return fail("it is not a JSON object");
    if (!read()) return false;
    return at_ == end_ || fail("more follows its object; each row needs a line of its own, with no comma after it");
  }

  bool fail(std::string why) { return fault_ = std::move(why), false; }
  std::string fault() const;

 private:
  static constexpr const char* kTooDeep = "it is nested past the limit of 32 levels";
  std::string_view digits();
  bool escape(std::string* text);
  bool code_unit(uint32_t& unit);

  const char *at_, *end_;
  std::string key_, fault_;
};

inline bool is_space(char c) { return c == ' ' || c == '\t' || c == '\r'; }

// Calls `visit(number, line)` for those that are not blank, and gives the number of all lines.
template <class Visit>
int64_t each_line(std::string_view text, const Visit& visit) {
  int64_t number = 0;
  for (size_t start = 0, end; start < text.size(); start = end + 1, ++number) {
    size_t stop = end = std::min(text.find('\n', start), text.size());
    if (text.substr(start, 3) == "\xef\xbb\xbf") start += 3;  // a byte-order mark, also where files were joined
    while (start < stop && is_space(text[stop - 1])) --stop;
    if (start < stop) visit(number, text.substr(start, stop - start));
  }
  return number;
}

}  // namespace bl::json
