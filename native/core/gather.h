#pragma once

#include <memory>
#include <vector>

#include "core.h"

namespace bl {

struct Field;

// One gather, checked and with its memory allocated. Only `run` may be called without the GIL.
struct Work {
  void run();
  nb::object finish() const;  // the result, or the error of a mapped file that has changed

  nb::object owner;  // the Gather, which owns the fields
  const std::vector<Field>* fields;
  std::vector<int64_t> rows;
  nb::object result;
  const Field* failed = nullptr;
};

// `gather` is a Gather.
Work plan_work(nb::handle gather, nb::handle indices);

}  // namespace bl
