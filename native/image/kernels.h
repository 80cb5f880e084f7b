// The operations of a chain, with torchvision's arithmetic. `in` and `out` never overlap.
#pragma once

#include <vector>

#include "filter.h"
#include "pixels.h"

namespace bl::image {

// What the kernels may use.
struct Scratch {
  bool wide;
  std::vector<int> rows, columns;
  std::vector<double> weights;
  Buffer<uint8_t> bytes;
  Buffer<uint16_t> words;
  Buffer<int32_t> places;
};

// remap.cpp: each output pixel is one input pixel, or the fill.
enum class Border { kConstant, kEdge, kReflect, kSymmetric };
void resize_nearest(const Pixels& in, const Axis& y, const Axis& x, bool exact, const Planes& out, Scratch& scratch);
// `out` shows `in` from (top, left), and may stick out on any side.
void pad(const Pixels& in, int top, int left, Border border, const Fill& fill, const Planes& out, Scratch& scratch);

// warp.cpp: the output at (x, y) is the input at (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]).
void warp(const Planes& in, const double* m, bool bilinear, const Fill& fill, const Planes& out, Scratch& scratch);

// convolve.cpp
void blur(const Planes& in, int width, int height, double sigma, const Planes& out, Scratch& scratch);
void sharpen(const Planes& in, float factor, const Planes& out, Scratch& scratch);

// tint.cpp: in place, for three channels.
void saturate(const Planes& image, float factor, bool wide);
void turn_hue(const Planes& image, double turns, bool wide);
float mean_grey(const Planes& image, bool wide);

// From levels to the output's items.
struct Conversion {
  int size;           // of an item, in bytes
  const void* table;  // null, or for each channel of the output an item for each level
  bool formula;       // the table has three floats a channel instead, for (level * scale - mean) / deviation
};

// levels.cpp: changes that take each channel's value to another. They are gathered in one table and applied once.
class Levels {
 public:
  void reset() { pending_ = false; }
  void blend(float factor, float towards);
  void posterize(int bits);
  void solarize(double threshold);
  void autocontrast(const Planes& image, bool wide);
  void equalize(const Planes& image);
  // Applies the changes to the image, and forgets them.
  void apply(const Planes& image);
  // Applies them on the way to `out`. A grey image fills every channel.
  void store(const Planes& image, const Conversion& conversion, const Pixels& out, bool wide);

 private:
  template <typename Change>
  void change(int c, Change function);
  template <typename Change>
  void change_all(Change function);
  template <typename Item>
  void look_up(const Planes& image, const Item* table, const Pixels& out) const;

  bool pending_ = false;
  uint8_t tables_[3][256];
};

// mix.cpp: row i of `out` is `share` of row i of `in`, and the rest of the row before it.
void mix_rows(const float* in, size_t rows, size_t size, float share, float* out, bool wide);
void mix_rows(const uint8_t* in, size_t rows, size_t size, float share, uint8_t* out, bool wide);

// png.cpp: `in` has a byte for the kind of filter before each row. False if one is unknown.
bool unfilter(const uint8_t* in, size_t rows, size_t size, uint8_t* out);

// A float in 0 … 255, cut to a level as PyTorch cuts it. The bounds are applied to integers, which vectorises.
BL_INLINE uint8_t truncated(float value) { return to_byte(int(value)); }

}  // namespace bl::image
