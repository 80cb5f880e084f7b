// Crops, flips, padding and nearest-neighbour resizes: a table for each axis says where a pixel comes from.
#include "kernels.h"

namespace bl::image {

namespace {

constexpr int kOutside = -1;

void remap(const Pixels& in, const Fill& fill, const Planes& out, const Scratch& scratch) {
  const int *rows = scratch.rows.data(), *columns = scratch.columns.data(), width = out.width;
  const ptrdiff_t step = in.column;
  // The longest stretch that is a plain copy.
  Span copied;
  for (int begin = 0, x = 1; step == 1 && x <= width; ++x) {
    if (x < width && columns[x - 1] != kOutside && columns[x] == columns[x - 1] + 1) continue;
    if (x - begin > std::max(copied.size(), 1)) copied = {begin, x};
    begin = x;
  }
  for (int y = 0; y < out.height; ++y) {
    for (int c = 0; c < out.channels; ++c) {
      uint8_t* __restrict target = out.line(c, y);
      const uint8_t outside = fill[c];
      if (rows[y] == kOutside) {
        std::memset(target, outside, width);
      } else if (y && rows[y] == rows[y - 1]) {
        std::memcpy(target, out.line(c, y - 1), width);
      } else {
        const uint8_t* source = in.line(c, rows[y]);
        for (Span part : {Span{0, copied.begin}, Span{copied.end, width}}) {
          for (int x = part.begin; x < part.end; ++x) {
            target[x] = columns[x] == kOutside ? outside : source[columns[x] * step];
          }
        }
        if (copied.size()) std::memcpy(target + copied.begin, source + columns[copied.begin], copied.size());
      }
    }
  }
}

// In single precision, as PyTorch picks them.
void nearest(const Axis& axis, bool exact, std::vector<int>& places) {
  const float scale = float(axis.length) / float(axis.resized), shift = exact ? 0.5f : 0;
  places.resize(axis.size);
  for (int i = 0; i < axis.size; ++i) {
    int64_t place = axis.offset + (axis.flipped ? axis.size - 1 - i : i);
    if (axis.length != axis.resized) place = std::min(int64_t((float(place) + shift) * scale), axis.length - 1);
    places[i] = int(axis.start + place);
  }
}

int continued(int64_t i, int length, Border border) {
  if (0 <= i && i < length) return int(i);
  if (border == Border::kConstant) return kOutside;
  if (border == Border::kEdge) return i < 0 ? 0 : length - 1;
  if (border == Border::kReflect) return reflect(i, length);
  const int64_t period = 2 * length, place = (i % period + period) % period;
  return int(place < length ? place : period - 1 - place);
}

}  // namespace

void resize_nearest(const Pixels& in, const Axis& y, const Axis& x, bool exact, const Planes& out, Scratch& scratch) {
  nearest(y, exact, scratch.rows);
  nearest(x, exact, scratch.columns);
  remap(in, {}, out, scratch);
}

void pad(const Pixels& in, int top, int left, Border border, const Fill& fill, const Planes& out, Scratch& scratch) {
  scratch.rows.resize(out.height);
  scratch.columns.resize(out.width);
  for (int y = 0; y < out.height; ++y) scratch.rows[y] = continued(top + y, in.height, border);
  for (int x = 0; x < out.width; ++x) scratch.columns[x] = continued(left + x, in.width, border);
  remap(in, fill, out, scratch);
}

}  // namespace bl::image
