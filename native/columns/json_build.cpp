#include <charconv>

#include "json.h"

namespace bl::json {

template <class Value>
static bool parse(std::string_view text, Value& value) {
  return std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc();
}

template <class Value>
static bool append(std::string& data, Value value) {
  return data.append(reinterpret_cast<const char*>(&value), sizeof value), true;
}

std::pair<int64_t, int64_t> build(std::string_view text, Column& root, std::vector<Fault>& faults) {
  int64_t rows = 0;
  const int64_t lines = each_line(text, [&](int64_t number, std::string_view line) {
    const size_t before = root.valid.size();
    Lexer lexer(line);
    if (!lexer.row([&] { return root.add(lexer, 0); })) {
      root.resize(before);
      faults.push_back({rows, number, lexer.fault()});
    }
    ++rows;
  });
  return {rows, lines};
}

void Column::resize(size_t rows) {
  valid.resize(rows);
  if (type == kRecord) {
    for (Column* member : members.in_order) member->resize(rows);
  } else if (type == kList || type == kString || type == kSource) {
    offsets.resize(rows + 1, int64_t(offsets.back()));
    type == kList ? members.in_order[0]->resize(offsets.back()) : data.resize(offsets.back());
  } else {
    data.resize(rows * (type == kNull ? 0 : type == kBoolean ? 1 : 8));
  }
}

bool Column::add(Lexer& lexer, int depth) {
  if (lexer.next() == 'n') return resize(valid.size() + 1), lexer.take("null");
  return add_value(lexer, depth) && (valid += '\1', true);
}

bool Column::add_value(Lexer& lexer, int depth) {
  const char first = lexer.next();
  const size_t row = valid.size();
  if (type == kRecord && first == '{') {
    size_t place = 0;
    const bool sound = lexer.object(depth, [&](std::string_view key) {
      Column* member = members.find(key, place++);
      if (!member) return lexer.skip(depth + 1);
      return member->valid.size() > row ? lexer.fail("it has " + member->path + " twice") : member->add(lexer, depth + 1);
    });
    for (Column* member : members.in_order)
      if (member->valid.size() == row) member->resize(row + 1);
    return sound;
  }
  if (type == kList && first == '[') {
    Column& items = *members.in_order[0];
    return lexer.list(depth, [&] { return items.add(lexer, depth + 1); }) && (offsets.push_back(items.valid.size()), true);
  }
  if ((type == kString || type == kSource) && first == '"') return lexer.string(&data) && (offsets.push_back(data.size()), true);
  if (type == kSource) {
    const char* start = lexer.position();
    if (!lexer.skip(depth)) return false;
    const std::string_view source(start, lexer.position() - start);
    offsets.push_back(data.append(source).size());
    return is_utf8(source) || lexer.fail("a string in it is not UTF-8");
  }
  if ((type == kBoolean || type == kFlag) && (first == 't' || first == 'f'))
    return lexer.skip(depth) && (type == kFlag ? append(data, double(first == 't')) : append(data, first == 't'));
  if (type >= kInt64 && type <= kWhole && std::string_view("{[\"tf").find(first) == std::string_view::npos)
    return add_number(lexer);
  return refuse(lexer, depth);
}

bool Column::add_number(Lexer& lexer) {
  Lexer::Number number;
  if (!lexer.number(number)) return false;
  int64_t whole;
  uint64_t natural;
  double real;
  if (type == kInt64 && number.whole && parse(number.text, whole)) return append(data, whole);
  if (type == kUint64 && number.whole && parse(number.text, natural)) return append(data, natural);
  if (type == kFloat && parse(number.text, real)) return append(data, real);
  if (type == kWhole && number.whole && parse(number.text, whole) && whole <= 1ll << 53 && whole >= -(1ll << 53))
    return append(data, double(whole));
  const std::string found = path + " is " + std::string(number.text.substr(0, 40));
  if (type == kWhole) return lexer.fail(found + ", which the floats of a column with gaps would round; give nulls=");
  return lexer.fail(found + ", which 64 bits cannot hold beside the column's other values; give str in dtypes=");
}

bool Column::refuse(Lexer& lexer, int depth) const {
  static const char* const expected[] = {"nothing",  "a boolean", "a number", "a number", "a number", "a number",
                                         "a boolean", "a string",  "",         "a list",   "an object"};
  const char first = lexer.next();
  const char* found = first == '{' ? "an object" : first == '[' ? "a list" : first == '"' ? "a string"
                      : first == 't' || first == 'f' ? "a boolean" : "a number";
  return lexer.skip(depth) && lexer.fail(path + " is " + found + ", but in most rows " + expected[type] +
                                         "; with str in dtypes=, a column takes any value as text");
}

}  // namespace bl::json
