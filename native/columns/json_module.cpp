#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <numeric>

#include "json.h"
#include "nogil.h"

namespace nb = nanobind;

namespace bl::json {
namespace {

nb::dict summary(const Survey::Node& node) {
  static const char* const kinds[] = {"null", "boolean", "integer", "negative", "unsigned", "float", "string", "list", "object"};
  nb::dict result, members;
  for (int kind = 0; kind < Survey::kKinds; ++kind) result[kinds[kind]] = node.counts[kind];
  for (const Survey::Node* member : node.members.in_order)
    if (std::accumulate(member->counts.begin(), member->counts.end(), int64_t(0)))  // else only a bad line had it
      members[nb::cast(member->key)] = summary(*member);
  result["members"] = members;
  if (node.counts[Survey::kList]) result["items"] = node.items ? summary(*node.items) : summary(Survey::Node());
  result["bytes"] = node.bytes;
  result["crowded"] = node.crowded;
  return result;
}

Column& add_column(std::deque<Column>& columns, nb::handle spec, const std::string& parent) {
  static const char* const names[] = {"null", "bool", "int64", "uint64", "double", "whole", "flag", "string", "source", "list", "record"};
  Column& column = columns.emplace_back();
  column.key = nb::cast<std::string>(spec[0]);
  const std::string path = parent + (parent.empty() || column.key.empty() ? "" : ".") + column.key;
  column.path = "'" + path + "'";
  const auto type = std::find(std::begin(names), std::end(names), nb::cast<std::string>(spec[1])) - names;
  column.type = Column::Type(std::min<int>(type, Column::kRecord));
  for (nb::handle member : spec[2]) column.members.add(&add_column(columns, member, path));
  if (type > Column::kRecord || (type == Column::kList && column.members.in_order.size() != 1))
    throw nb::value_error("a column has a type that JSON has not");
  return column;
}

template <class Buffer>
nb::object give(Buffer& buffer) {
  auto* kept = new Buffer(std::move(buffer));
  nb::capsule owner(kept, [](void* pointer) noexcept { delete static_cast<Buffer*>(pointer); });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t>(kept->data(), {kept->size() * sizeof *kept->data()}, owner));
}

nb::tuple buffers(Column& column) {
  nb::list members;
  for (Column* member : column.members.in_order) members.append(buffers(*member));
  return nb::make_tuple(give(column.valid), give(column.offsets), give(column.data), members);
}

nb::tuple parse_json(nb::bytes text, nb::handle spec) {
  std::deque<Column> columns;
  std::vector<Fault> faults;
  Column& root = add_column(columns, spec, "");
  const std::string_view content(text.c_str(), text.size());
  std::pair<int64_t, int64_t> counts;
  {
    NoGil unlocked(true);
    // Growing would copy the text several times over. What is reserved and not used takes no memory.
    for (Column* column : root.members.in_order)
      if (column->type == Column::kString && root.members.in_order.size() <= 16) column->data.reserve(content.size());
    counts = build(content, root, faults);
  }
  nb::list found;
  for (const Fault& fault : faults) found.append(nb::make_tuple(fault.row, fault.line, fault.why));
  return nb::make_tuple(buffers(root), counts.first, counts.second, found);
}

}  // namespace

void bind(nb::module_& module) {
  module.def("parse_json", parse_json);
  nb::class_<Survey>(module, "JsonSurvey")
      .def(nb::init<>())
      .def("add",
           [](Survey& survey, nb::bytes text) {
             const std::string_view content(text.c_str(), text.size());
             NoGil unlocked(true);
             return survey.add(content);
           })
      .def("summary", [](const Survey& survey) { return summary(survey.root()); })
      .def("first_fault", [](const Survey& survey) { return std::pair(survey.first_fault.line, survey.first_fault.why); });
}

}  // namespace bl::json
