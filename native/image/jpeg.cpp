#include "jpeg.h"

namespace bl::image {

namespace {

// Real files have about ten. Each costs a pass over the image, however few bytes it has.
constexpr int kMostScans = 256;

// The MCUs of `size` pixels that hold `pixels` and `margin` more on each side.
Span covering(Span pixels, int margin, int extent, int size) {
  return {std::max(pixels.begin - margin, 0) / size, ceil_div(std::min(pixels.end + margin, extent), size)};
}

}  // namespace

void Jpeg::decode(Markers& markers, Span x, Span y) {
  frame_ = markers.frame, x_ = x, y_ = y;
  // Every block takes a bit at least, so a false size is refused before memory is set aside for it.
  if (int64_t(markers.scan.columns) * markers.scan.rows > (markers.end - markers.at) * 8) throw Damaged(kCut);
  plan_planes();

  for (int scans = 1;; ++scans) {
    load_scan(markers);
    const int closing = data_.closing_marker();
    try {
      frame_.progressive ? read_progressive(markers.scan) : read_sequential(markers.scan);
    } catch (const Damaged&) {
      if (closing == ScanData::kNoMarker) throw Damaged(kCut);
      throw;
    }
    // What follows a complete image is of no account, unless it is a further scan, which would change the pixels.
    const bool goes_on = frame_.progressive && (closing == kScan || closing == kHuffman);
    if ((complete() && !goes_on) || !markers.next_scan()) break;
    if (scans == kMostScans) throw Damaged("it has more than 256 scans");
  }
  if (!complete()) throw Damaged("its scans end before the image is complete");

  for (int c = 0; frame_.progressive && c < frame_.count; ++c) {
    transform(planes_[c], planes_[c].rows.begin, planes_[c].rows.size());
  }
  lines_.zeroed(4 * size_t(x.size() + kSlack));
  blend_.uninitialised(x.size() + kSlack);
  watch_.lap(kIdct);
}

void Jpeg::plan_planes() {
  // Upsampling looks at the neighbouring sample.
  Span columns = covering(x_, frame_.h > 1 ? frame_.h : 0, frame_.width, 8 * frame_.h);
  Span rows = covering(y_, frame_.v > 1 ? frame_.v : 0, frame_.height, 8 * frame_.v);
  size_t mcus = size_t(ceil_div(frame_.width, 8 * frame_.h)) * ceil_div(frame_.height, 8 * frame_.v);
  for (int c = 0; c < frame_.count; ++c) {
    const Component& component = frame_.components[c];
    Plane& plane = planes_[c];
    plane.columns = {columns.begin * component.h, columns.end * component.h};
    plane.rows = {rows.begin * component.v, rows.end * component.v};
    plane.seen = false;
    plane.samples.uninitialised(size_t(plane.stride()) * plane.rows.size() * 8 + kSlack);
    plane.blocks.zeroed(size_t(plane.columns.size()) * (frame_.progressive ? plane.rows.size() : component.v));
    if (frame_.progressive) {
      plane.nonzero.zeroed(mcus * component.h * component.v);
      std::fill_n(plane.reached, 64, -1);
    }
  }
}

void Jpeg::load_scan(Markers& markers) {
  const Scan& scan = markers.scan;
  for (int i = 0; i < scan.count; ++i) {
    int c = scan.parts[i].component;
    Plane& plane = planes_[c];
    if (plane.seen) continue;
    plane.seen = true;
    const uint16_t* steps = markers.quantiser(frame_.components[c]);
    for (int k = 0; k < 64; ++k) plane.steps.at[kPlace[k]] = int16_t(steps[k]);
  }
  watch_.lap(kTables);
  markers.at = data_.load(markers.at, markers.end, scan.restart_every);
  watch_.lap(kEntropy);
}

bool Jpeg::complete() const {
  return std::all_of(planes_, planes_ + frame_.count, [&](const Plane& plane) {
    return frame_.progressive ? std::count(plane.reached, plane.reached + 64, 0) == 64 : plane.seen;
  });
}

void Jpeg::transform(Plane& plane, int row, int count) {
  int width = plane.columns.size();
  for (int i = 0; i < count; ++i) {
    Block* blocks = plane.blocks.data() + size_t(i) * width;
    inverse_dct(blocks, width, plane.steps, plane.line((row + i) * 8), plane.stride(), wide_);
  }
}

}  // namespace bl::image
