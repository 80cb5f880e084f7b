// Decodes a region of a JPEG to the pixels that libjpeg-turbo gives for the whole.
//
// A Huffman code has no known place until all before it are read, so every code is read; that also shows damage
// whatever the region. But outside the region only their lengths are looked at, and nothing is stored or transformed.
#pragma once

#include "bits.h"
#include "huffman.h"
#include "idct.h"
#include "markers.h"
#include "resize.h"

namespace bl::image {

// The part of one component that the region needs.
struct Plane {
  Span columns, rows;  // in blocks
  Block steps;
  bool seen;  // in a scan
  Buffer<uint8_t> samples;
  Buffer<Block> blocks;      // sequential: one row of MCUs; progressive: all of columns by rows
  Buffer<uint64_t> nonzero;  // progressive: for each block of the whole image, a bit for each coefficient
  int8_t reached[64];        // progressive: the lowest bit known of each coefficient, or -1

  ptrdiff_t stride() const { return columns.size() * 8; }
  // The first sample kept of the component's row y.
  uint8_t* line(int y) const { return samples.data() + (y - rows.begin * 8) * stride(); }
};

// One decoder serves many images in turn, and keeps its memory between them.
class Jpeg final : public Rows {
 public:
  Jpeg(bool wide, Stopwatch& watch) : wide_(wide), watch_(watch) {}

  // `markers` has been opened; x and y lie in the image and are not empty.
  void decode(Markers& markers, Span x, Span y);
  const uint8_t* read(int y, uint8_t* rgbx) override;  // color.cpp

 private:
  void plan_planes();
  void load_scan(Markers& markers);
  bool complete() const;
  void read_sequential(const Scan& scan);   // sequential.cpp
  void read_progressive(const Scan& scan);  // progressive.cpp
  // Transforms `count` block rows, from the start of the plane's blocks to the component's block row `row` and on.
  void transform(Plane& plane, int row, int count);

  const bool wide_;
  Stopwatch& watch_;
  Frame frame_;
  Span x_, y_;
  Plane planes_[4];
  ScanData data_;
  Codes codes_[4];  // DC, or AC in a progressive scan of those
  Pairs ac_[4];
  Buffer<uint8_t> lines_;
  Buffer<uint16_t> blend_;
};

}  // namespace bl::image
