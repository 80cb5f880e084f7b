#pragma once

#include <memory>
#include <vector>

#include "core.h"

namespace bl {

struct Field;

// One gather, checked and with its memory allocated. Only `run` may be called without the GIL.
struct Work {
  void run() const;

  nb::object owner;  // the Gather, which owns the fields
  const std::vector<Field>* fields;
  std::vector<int64_t> rows;
  nb::object result;
};

// `gather` is a Gather.
Work plan_work(nb::handle gather, nb::handle indices);

}  // namespace bl
