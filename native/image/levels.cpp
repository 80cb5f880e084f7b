// Lookup tables: the changes of level, and with them the conversion to the output's type and layout.
#include <numeric>

#include "kernels.h"

namespace bl::image {

namespace {

BL_INLINE Span range_of(const uint8_t* in, size_t count) {
  uint8_t least = 255, most = 0;
  for (size_t i = 0; i < count; ++i) least = std::min(least, in[i]), most = std::max(most, in[i]);
  return {least, most + 1};
}

// Eight levels at a time, for one load in place of eight. `out` may be `in`.
template <typename Item>
void look_up_run(const uint8_t* in, size_t count, const Item* table, uint8_t* out, ptrdiff_t step) {
  size_t i = 0;
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
  for (uint64_t eight; i + 8 <= count; i += 8) {
    std::memcpy(&eight, in + i, 8);
    for (int j = 0; j < 8; ++j, out += step) std::memcpy(out, table + (eight >> 8 * j & 255), sizeof(Item));
  }
#endif
  for (; i < count; ++i, out += step) std::memcpy(out, table + in[i], sizeof(Item));
}

// The batch is not in the cache, so asking for its lines early makes this twice as fast.
BL_INLINE void standardise(const uint8_t* in, size_t count, const float* formula, float* __restrict out) {
  constexpr size_t kPiece = 32, kAhead = 512;
  const float scale = formula[0], mean = formula[1], deviation = formula[2];
  size_t at = 0;
  for (; at + kPiece <= count; at += kPiece) {
    __builtin_prefetch(out + at + kAhead, 1), __builtin_prefetch(out + at + kAhead + kPiece / 2, 1);
    for (size_t i = 0; i < kPiece; ++i) out[at + i] = (float(in[at + i]) * scale - mean) / deviation;
  }
  for (; at < count; ++at) out[at] = (float(in[at]) * scale - mean) / deviation;
}

BL_INLINE void interleave(const uint8_t* red, const uint8_t* green, const uint8_t* blue, size_t count,
                          uint8_t* __restrict out) {
  for (size_t i = 0; i < count; ++i) out[3 * i] = red[i], out[3 * i + 1] = green[i], out[3 * i + 2] = blue[i];
}

}  // namespace

template <typename Change>
void Levels::change(int c, Change function) {
  if (!pending_) {
    for (auto& table : tables_) std::iota(table, table + 256, 0);
  }
  pending_ = true;
  for (uint8_t& level : tables_[c]) level = function(level);
}

template <typename Change>
void Levels::change_all(Change function) {
  for (int c = 0; c < 3; ++c) change(c, function);
}

void Levels::blend(float factor, float towards) {
  change_all([=](uint8_t level) { return truncated(float(level) * factor + towards * (1 - factor)); });
}

void Levels::posterize(int bits) {
  change_all([=](uint8_t level) { return uint8_t(level & 0xFF00 >> bits); });
}

void Levels::solarize(double threshold) {
  change_all([=](uint8_t level) { return uint8_t(level >= float(threshold) ? 255 - level : level); });
}

void Levels::autocontrast(const Planes& image, bool wide) {
  apply(image);
  for (int c = 0; c < image.channels; ++c) {
    const Span range = vectorised<range_of>(wide, image.plane(c), image.area());
    const float step = float(range.size() - 1) * float(1.0 / 255);
    if (step > 0) change(c, [=](uint8_t level) { return truncated(float(level - range.begin) / step); });
  }
}

void Levels::equalize(const Planes& image) {
  for (int c = 0; c < image.channels; ++c) {
    // Four counters a level, so that a flat stretch does not wait on one.
    uint32_t parts[4][256] = {};
    const uint8_t* in = image.plane(c);
    const size_t count = image.area();
    for (size_t i = 0; i + 4 <= count; i += 4) {
      for (int j = 0; j < 4; ++j) ++parts[j][in[i + j]];
    }
    for (size_t i = count / 4 * 4; i < count; ++i) ++parts[0][in[i]];

    uint64_t below[257] = {};  // the pixels under each level, as the earlier changes leave them
    for (auto& part : parts) {
      for (int level = 0; level < 256; ++level) below[(pending_ ? tables_[c][level] : level) + 1] += part[level];
    }
    std::partial_sum(below, below + 257, below);
    const uint64_t step = std::find(below, below + 257, count)[-1] / 255;
    auto equalized = [&](uint8_t level) { return uint8_t(std::min<uint64_t>((below[level] + step / 2) / step, 255)); };
    if (step) change(c, equalized);
  }
}

void Levels::apply(const Planes& image) {
  for (int c = 0; pending_ && c < image.channels; ++c) {
    look_up_run(image.plane(c), image.area(), tables_[c], image.plane(c), 1);
  }
  pending_ = false;
}

template <typename Item>
void Levels::look_up(const Planes& image, const Item* table, const Pixels& out) const {
  Item items[kMostChannels][256];
  for (int c = 0; c < out.channels; ++c) {
    for (int i = 0; i < 256; ++i) {
      const int level = pending_ ? tables_[c % image.channels][i] : i;
      items[c][i] = table ? table[c * 256 + level] : Item(level);
    }
  }
  const bool planar = out.column == sizeof(Item) && out.row == out.width * out.column;
  for (int y = 0; y < (planar ? 1 : out.height); ++y) {
    for (int c = 0; c < out.channels; ++c) {
      const size_t count = planar ? out.area() : out.width;
      look_up_run(image.line(c % image.channels, y), count, items[c], out.line(c, y), out.column);
    }
  }
}

void Levels::store(const Planes& image, const Conversion& conversion, const Pixels& out, bool wide) {
  const auto [size, table, formula] = conversion;
  const bool copy = !table && !pending_;
  if (formula && !pending_ && out.column == size && out.row == out.width * out.column) {
    for (int c = 0; c < out.channels; ++c) {
      vectorised<standardise>(wide, image.plane(c % image.channels), out.area(), static_cast<const float*>(table) + 3 * c,
                              reinterpret_cast<float*>(out.line(c, 0)));
    }
  } else if (formula) {
    uint8_t levels[256];
    float items[kMostChannels * 256];
    std::iota(levels, levels + 256, 0);
    for (int c = 0; c < out.channels; ++c) standardise(levels, 256, static_cast<const float*>(table) + 3 * c, items + 256 * c);
    look_up(image, items, out);
  } else if (copy && out.column == 1) {
    for (int c = 0; c < out.channels; ++c) {
      for (int y = 0; y < out.height; ++y) std::memcpy(out.line(c, y), image.line(c % image.channels, y), out.width);
    }
  } else if (copy && image.channels == 3 && out.channel == 1 && out.column == 3 && out.row == 3 * out.width) {
    vectorised<interleave>(wide, image.plane(0), image.plane(1), image.plane(2), image.area(), out.data);
  } else if (size == 1) {
    look_up(image, static_cast<const uint8_t*>(table), out);
  } else if (size == 2) {
    look_up(image, static_cast<const uint16_t*>(table), out);
  } else if (size == 4) {
    look_up(image, static_cast<const uint32_t*>(table), out);
  } else {
    look_up(image, static_cast<const uint64_t*>(table), out);
  }
}

}  // namespace bl::image
