// Crops, resizes and flips in one pass: along the rows and then down the columns, rounding between as Pillow does.
#pragma once

#include "filter.h"

namespace bl::image {

// Where the source's pixels come from.
class Rows {
 public:
  // Writes the wanted columns of row y, four bytes a pixel. There is room for kSlack pixels more.
  virtual void read(int y, uint8_t* rgbx) = 0;

 protected:
  ~Rows() = default;
};

struct Format {
  int width, height;
  bool bicubic, channels_first;
};

class Resizer {
 public:
  Resizer(Format format, bool wide, Stopwatch& watch) : format_(format), wide_(wide), watch_(watch) {}

  void plan(const Axis& x, const Axis& y, bool flip);
  // The source pixels that the plan needs.
  Span columns() const { return x_.span; }
  Span rows() const { return y_.span; }
  // Writes width * height * 3 bytes.
  void run(Rows& source, uint8_t* out);

 private:
  const Format format_;
  const bool wide_;
  Stopwatch& watch_;
  Filter x_, y_;
  Buffer<uint8_t> source_, ring_, line_;
  Buffer<const uint8_t*> window_;
};

}  // namespace bl::image
