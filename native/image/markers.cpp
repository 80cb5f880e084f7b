#include "markers.h"

#include <string>

namespace bl::image {

namespace {

void check(bool holds, const char* what) {
  if (!holds) throw Damaged(std::string("it has an invalid ") + what);
}

}  // namespace

// The bytes of one segment, read with bounds checks.
class Markers::Segment {
 public:
  Segment(const uint8_t* data, size_t size) : at_(data), left_(size) {}
  size_t left() const { return left_; }
  const uint8_t* take(size_t count) {
    check(count <= left_, "segment length");
    left_ -= count;
    return (at_ += count) - count;
  }
  int byte() { return *take(1); }
  int word() {
    const uint8_t* bytes = take(2);
    return bytes[0] << 8 | bytes[1];
  }
  bool is(const char* tag, size_t least) const { return left_ >= least && !std::memcmp(at_, tag, std::strlen(tag)); }

 private:
  const uint8_t* at_;
  size_t left_;
};

bool Markers::open() {
  if (end - at < 3 || at[0] != 0xFF || at[1] != kStart || at[2] != 0xFF) return false;
  at += 2;
  bool found = next_scan();
  if (unsupported_) return false;
  if (!found) throw Damaged("it ends before any pixel data");
  frame.colors = colors();
  // Motion JPEG frames leave their Huffman tables out.
  return scan.parts[0].dc != nullptr;
}

// Passes over stray bytes between segments, as other decoders do.
int Markers::next_marker() {
  for (; end - at >= 2; ++at) {
    if (at[0] == 0xFF && at[1] != 0 && at[1] != 0xFF) return (at += 2)[-1];
  }
  throw Damaged(kCut);
}

bool Markers::next_scan() {
  while (!unsupported_) {
    int marker = next_marker();
    if (marker == kEnd) break;
    check(marker != kStart, "second start marker");
    if (marker == kTemporary || (marker & ~7) == kRestart0) continue;
    if (end - at < 2) throw Damaged(kCut);
    int length = std::max(at[0] << 8 | at[1], 2);
    if (end - at < length) throw Damaged(kCut);
    Segment segment(at + 2, length - 2);
    at += length;

    if (marker == kScan) {
      read_scan(segment);
      return true;
    } else if (marker == kHuffman) {
      read_code_lists(segment);
    } else if (marker == kQuantisers) {
      read_quantisers(segment);
    } else if (marker == kRestartInterval) {
      restart_every_ = segment.word();
    } else if (marker == kJfif && segment.is("JFIF", 14)) {
      jfif_ = true;
    } else if (marker == kAdobe && segment.is("Adobe", 12)) {
      adobe_transform_ = segment.take(12)[11];
    } else if (marker <= kLastFrameKind) {
      check(marker >= kBaseline && !frame.count, "marker");
      if (marker <= kProgressive) read_frame(segment, marker == kProgressive);
      else unsupported_ = true;  // lossless, hierarchical or arithmetic
    }
  }
  return false;
}

void Markers::read_frame(Segment segment, bool progressive) {
  int precision = segment.byte();
  frame.progressive = progressive;
  frame.height = segment.word();
  frame.width = segment.word();
  int count = segment.byte();
  check(frame.width && frame.height, "size of zero");
  unsupported_ = precision != 8 || (count != 1 && count != 3 && count != 4);
  if (unsupported_) return;

  frame.count = count;
  for (int i = 0; i < count; ++i) {
    const uint8_t* bytes = segment.take(3);
    Component& c = frame.components[i] = {bytes[0], bytes[1] >> 4, bytes[1] & 15, bytes[2], 0, 0};
    check(c.h >= 1 && c.h <= 4 && c.v >= 1 && c.v <= 4 && c.quantiser < 4, "frame header");
    frame.h = std::max(frame.h, c.h);
    frame.v = std::max(frame.v, c.v);
  }
  for (int i = 0; i < count; ++i) {
    Component& c = frame.components[i];
    unsupported_ |= frame.h % c.h || frame.v % c.v;
    c.width = ceil_div(frame.width * c.h, frame.h);
    c.height = ceil_div(frame.height * c.v, frame.v);
  }
}

void Markers::read_scan(Segment segment) {
  scan.count = segment.byte();
  check(scan.count >= 1 && scan.count <= frame.count, "scan header");
  bool used[4] = {};  // some writers give every component the same id
  int blocks = 0;
  for (int i = 0; i < scan.count; ++i) {
    int id = segment.byte(), tables = segment.byte(), c = 0;
    while (c < frame.count && (used[c] || frame.components[c].id != id)) ++c;
    check(c < frame.count && !(tables & 0xCC), "scan header");
    used[c] = true;
    blocks += frame.components[c].h * frame.components[c].v;
    scan.parts[i] = {c, code_lists_[0][tables >> 4], code_lists_[1][tables & 15]};
  }
  const uint8_t* bytes = segment.take(3);
  scan.first = bytes[0], scan.last = bytes[1], scan.high = bytes[2] >> 4, scan.low = bytes[2] & 15;
  scan.restart_every = restart_every_;

  if (scan.count == 1) {
    const Component& only = frame.components[scan.parts[0].component];
    scan.columns = ceil_div(only.width, 8), scan.rows = ceil_div(only.height, 8);
  } else {
    check(blocks <= 10, "scan header");
    scan.columns = ceil_div(frame.width, 8 * frame.h), scan.rows = ceil_div(frame.height, 8 * frame.v);
  }
  if (frame.progressive) {  // a sequential scan ignores these fields, and some phones fill them wrongly
    bool band = scan.first == 0 ? scan.last == 0 : scan.first <= scan.last && scan.last < 64 && scan.count == 1;
    check(band && scan.low <= 13 && (scan.high == 0 || scan.high == scan.low + 1), "scan header");
  }
}

void Markers::read_code_lists(Segment segment) {
  while (segment.left() > 16) {
    int slot = segment.byte(), symbols = 0;
    CodeList list = segment.take(16);
    for (int i = 0; i < 16; ++i) symbols += list[i];
    check(!(slot & ~0x13) && symbols <= 256, "Huffman table");
    segment.take(symbols);
    code_lists_[slot >> 4][slot & 3] = list;
  }
}

void Markers::read_quantisers(Segment segment) {
  while (segment.left()) {
    int head = segment.byte(), slot = head & 15;
    check(slot < 4, "quantisation table");
    for (uint16_t& step : quantisers_[slot]) step = uint16_t(head >> 4 ? segment.word() : segment.byte());
    has_quantiser_[slot] = true;
  }
}

const uint16_t* Markers::quantiser(const Component& component) const {
  if (!has_quantiser_[component.quantiser]) throw Damaged("it lacks a quantisation table");
  return quantisers_[component.quantiser];
}

// The standard is silent on colour. These are libjpeg's rules.
Colors Markers::colors() const {
  if (frame.count == 1) return Colors::kGrey;
  if (frame.count == 4) return adobe_transform_ > 0 ? Colors::kYcck : Colors::kCmyk;
  if (jfif_) return Colors::kYCbCr;
  if (adobe_transform_ >= 0) return adobe_transform_ ? Colors::kYCbCr : Colors::kRgb;
  const Component* c = frame.components;
  return c[0].id == 'R' && c[1].id == 'G' && c[2].id == 'B' ? Colors::kRgb : Colors::kYCbCr;
}

}  // namespace bl::image
