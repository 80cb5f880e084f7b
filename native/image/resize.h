// Crops, resizes and flips in one pass: along the rows and then down the columns, rounding between as Pillow does.
#pragma once

#include "filter.h"
#include "pixels.h"

namespace bl::image {

// Where the source's pixels come from.
class Rows {
 public:
  // The wanted columns of row y, four bytes a pixel. They may be written to `rgbx`, which has room for kSlack more.
  virtual const uint8_t* read(int y, uint8_t* rgbx) = 0;

 protected:
  ~Rows() = default;
};

class Resizer {
 public:
  Resizer(bool wide, Stopwatch& watch) : wide_(wide), watch_(watch) {}

  void plan(const Axis& y, const Axis& x, bool bicubic);
  // The source pixels that the plan needs.
  Span columns() const { return x_.span; }
  Span rows() const { return y_.span; }
  // `out` has the planned size and three channels.
  void run(Rows& source, const Pixels& out);
  static bool can_write(const Pixels& out) { return out.column == 1 || (out.column == 3 && out.channel == 1); }

 private:
  const bool wide_;
  Stopwatch& watch_;
  Filter x_, y_;
  bool upside_down_ = false;
  Buffer<uint8_t> source_, ring_, line_;
  Buffer<const uint8_t*> window_;
};

}  // namespace bl::image
