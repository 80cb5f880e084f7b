#include "json_lexer.h"

#include <charconv>
#include <cstring>

namespace bl::json {
namespace {

constexpr uint64_t kOnes = 0x0101010101010101, kHighBits = kOnes * 0x80;
constexpr const char* kBadEscape = "a string in it has a bad escape";

// Not 0 if any of eight bytes is a quote, a backslash or a control character.
uint64_t string_stops(uint64_t word) {
  const auto below = [](uint64_t x, uint64_t limit) { return (x - kOnes * limit) & ~x & kHighBits; };
  return below(word ^ kOnes * '"', 1) | below(word ^ kOnes * '\\', 1) | below(word, ' ');
}

void add_utf8(std::string& text, uint32_t code) {
  const int more = code >= 0x10000 ? 3 : code >= 0x800 ? 2 : code >= 0x80 ? 1 : 0;
  text += char((more ? 0xff80 >> more : 0) | code >> 6 * more);
  for (int shift = 6 * more - 6; shift >= 0; shift -= 6) text += char(0x80 | (code >> shift & 0x3f));
}

}  // namespace

bool is_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const uint8_t first = text[at++];
    if (first < 0x80) continue;
    const size_t more = first >= 0xf0 ? 3 : first >= 0xe0 ? 2 : 1;
    if (first < 0xc2 || first > 0xf4 || text.size() - at < more) return false;
    uint32_t code = first & (0x3f >> more);
    for (const uint8_t byte : text.substr(at, more)) {
      if (byte >> 6 != 2) return false;
      code = code << 6 | (byte & 0x3f);
    }
    at += more;
    if (code < (more == 3 ? 0x10000u : more == 2 ? 0x800u : 0x80u) || code > 0x10ffff || code >> 11 == 0x1b) return false;
  }
  return true;
}

char Lexer::next() {
  while (at_ != end_ && is_space(*at_)) ++at_;
  return at_ == end_ ? 0 : *at_;
}

bool Lexer::take(std::string_view word) {
  return std::string_view(at_, end_ - at_).substr(0, word.size()) == word && (at_ += word.size());
}

std::string_view Lexer::digits() {
  const char* start = at_;
  while (at_ != end_ && *at_ >= '0' && *at_ <= '9') ++at_;
  return {start, size_t(at_ - start)};
}

bool Lexer::number(Number& found) {
  const char* start = at_;
  const bool negative = take("-");
  const std::string_view whole = digits();
  const char* after_whole = at_;
  if (whole.empty()) {
    if (!take("Infinity") && (negative || !take("NaN"))) return false;  // as Python writes them
  } else {
    if ((whole.size() > 1 && whole[0] == '0') || (take(".") && digits().empty())) return false;
    if (take("e") || take("E")) {
      if (!take("+")) take("-");
      if (digits().empty()) return false;
    }
  }
  found = {{start, size_t(at_ - start)}, at_ == after_whole};
  return true;
}

bool Lexer::string(std::string* text) {
  for (++at_;;) {
    const char* start = at_;
    uint64_t seen = 0;
    for (uint64_t word; end_ - at_ >= 8 && (memcpy(&word, at_, 8), !string_stops(word)); at_ += 8) seen |= word;
    for (; at_ != end_ && *at_ != '"' && *at_ != '\\' && uint8_t(*at_) >= ' '; ++at_) seen |= uint8_t(*at_);
    if (at_ == end_) return false;
    if (text) {
      if (seen & kHighBits && !is_utf8({start, size_t(at_ - start)})) return fail("a string in it is not UTF-8");
      text->append(start, at_ - start);
    }
    if (*at_ == '"') return ++at_;
    if (*at_++ != '\\') return fail("a string in it has a control character that is not escaped");
    if (!escape(text)) return false;
  }
}

bool Lexer::code_unit(uint32_t& unit) {
  return (end_ - at_ >= 4 && std::from_chars(at_, at_ + 4, unit, 16).ptr == at_ + 4 && (at_ += 4)) || fail(kBadEscape);
}

bool Lexer::escape(std::string* text) {
  if (at_ == end_) return false;
  if (const size_t at = std::string_view("n\"\\/bfrt").find(*at_); at != std::string_view::npos) {
    if (text) *text += "\n\"\\/\b\f\r\t"[at];
    return ++at_;
  }
  uint32_t code = 0, low = 0;
  if (!take("u") || !code_unit(code)) return fail(kBadEscape);
  if (!text) return true;
  if (code >> 10 == 0x36 && take("\\u") && code_unit(low) && low >> 10 == 0x37)
    code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
  else if (code >> 11 == 0x1b)
    return fail("a string in it has half of a surrogate pair, which UTF-8 cannot hold");
  return add_utf8(*text, code), true;
}

bool Lexer::skip(int depth) {
  Number ignored;
  switch (next()) {
    case '{': return object(depth, [&](std::string_view) { return skip(depth + 1); });
    case '[': return list(depth, [&] { return skip(depth + 1); });
    case '"': return string(nullptr);
    case 't': return take("true");
    case 'f': return take("false");
    case 'n': return take("null");
    default: return number(ignored);
  }
}

std::string Lexer::fault() const {
  if (!fault_.empty()) return fault_;
  return at_ == end_ ? "it ends before its object does; it is cut short, or the object goes on in the next line"
                     : "it is not valid JSON";
}

}  // namespace bl::json
