// A JPEG's marker segments (ITU-T T.81, annex B).
#pragma once

#include "common.h"

namespace bl::image {

inline constexpr char kCut[] = "the file is cut short";

enum Marker {
  kTemporary = 0x01,
  kBaseline = 0xC0,
  kExtended = 0xC1,
  kProgressive = 0xC2,
  kHuffman = 0xC4,
  kLastFrameKind = 0xCF,
  kRestart0 = 0xD0,
  kStart = 0xD8,
  kEnd = 0xD9,
  kScan = 0xDA,
  kQuantisers = 0xDB,
  kRestartInterval = 0xDD,
  kJfif = 0xE0,
  kAdobe = 0xEE,
};

enum class Colors { kGrey, kYCbCr, kRgb, kCmyk, kYcck };

struct Component {
  int id, h, v, quantiser;  // h by v blocks in each MCU
  int width, height;        // in its own samples
};

struct Frame {
  int width = 0, height = 0, count = 0;
  int h = 1, v = 1;  // the largest of the components'
  bool progressive = false;
  Colors colors = Colors::kGrey;
  Component components[4];
};

// A Huffman table as it lies in the file: 16 counts of codes by length, then the symbols.
using CodeList = const uint8_t*;

struct Scan {
  struct Part {
    int component;
    CodeList dc, ac;  // null where the file defines none
  };
  int count;
  Part parts[4];
  int first, last;    // the band of coefficients, in zigzag order
  int high, low;      // the bit that the scan before reached, and the bit that this one reaches
  int restart_every;  // MCUs, or 0
  int columns, rows;  // MCUs; in a scan of one component an MCU is one block
};

class Markers {
 public:
  Markers(const uint8_t* data, size_t size) : at(data), end(data + size) {}

  // Reads up to the first scan's data. False if this is not a JPEG, or is a kind that the decoder leaves to Pillow.
  bool open();
  // Reads from `at` up to the next scan's data. False at the end of the image.
  bool next_scan();
  // A component's 64 steps, in zigzag order.
  const uint16_t* quantiser(const Component& component) const;

  const uint8_t* at;
  const uint8_t* const end;
  Frame frame;
  Scan scan;

 private:
  class Segment;
  int next_marker();
  void read_frame(Segment segment, bool progressive);
  void read_scan(Segment segment);
  void read_code_lists(Segment segment);
  void read_quantisers(Segment segment);
  Colors colors() const;

  bool unsupported_ = false, jfif_ = false;
  int adobe_transform_ = -1, restart_every_ = 0;
  CodeList code_lists_[2][4] = {};
  uint16_t quantisers_[4][64];
  bool has_quantiser_[4] = {};
};

}  // namespace bl::image
