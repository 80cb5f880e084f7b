#include "bits.h"

#include "markers.h"

namespace bl::image {

namespace {

// More than one MCU can read: 10 blocks of 64 symbols of 31 bits.
constexpr size_t kPadding = 4096;
// Some cameras leave a few bytes after their data, with no other sign of where it ends.
constexpr int kStrayBytes = 4;

constexpr char kEndsEarly[] = "its pixel data ends before the image is complete";

}  // namespace

const uint8_t* ScanData::load(const uint8_t* at, const uint8_t* end, int restart_every) {
  uint8_t* const begin = bytes_.uninitialised(end - at + kPadding);
  uint8_t* out = begin;
  ends_.clear();
  restart_every_ = restart_every ? restart_every : INT64_MAX;
  for (;;) {
    auto mark = static_cast<const uint8_t*>(std::memchr(at, 0xFF, end - at));
    out = std::copy(at, mark ? mark : end, out);
    at = mark ? mark : end;
    while (at < end && *at == 0xFF) ++at;
    if (at == end) {  // the pixels may all be there even so
      if (mark) *out++ = 0xFF;
      ends_.push_back(out - begin);
      closing_ = kNoMarker;
      break;
    }
    int marker = closing_ = *at++;
    if (marker == 0) {
      *out++ = 0xFF;
      continue;
    }
    ends_.push_back(out - begin);
    if (size_t(marker) != 0xD0 + (ends_.size() - 1) % 8) break;
  }
  std::memset(out, 0, kPadding);
  return closing_ == kNoMarker ? end : at - 2;
}

const uint8_t* ScanData::open(size_t interval) {
  if (interval == ends_.size()) {
    throw Damaged((closing_ & ~7) == 0xD0 ? "its restart markers are out of order" : kEndsEarly);
  }
  interval_ = interval;
  mcus_left_ = restart_every_;
  limit_ = bytes_.data() + ends_[interval] + 8;  // Bits runs up to 8 bytes ahead
  return bytes_.data() + (interval ? ends_[interval - 1] : 0);
}

void ScanData::check_end(const uint8_t* next, uint32_t count) const {
  const uint8_t* end = bytes_.data() + ends_[interval_];
  int64_t left = (end - next) * 8 + count;
  if (left < 0) throw Damaged(kEndsEarly);
  if (left / 8 <= kStrayBytes && (closing_ != kNoMarker || left < 8)) return;
  // Padding is harmless, but lost pixels are not. Padding is a run of one byte that starts about where the MCUs end,
  // or anything after a last byte whose unused bits, if it has any, are ones, as writers make them.
  const uint8_t *rest = end - left / 8, *run = end - 1;
  while (run > bytes_.data() && run[-1] == end[-1]) --run;
  int fill = (1 << left % 8) - 1;
  if (run <= rest ? rest - run <= kStrayBytes : (rest[-1] & fill) == fill) return;
  throw Damaged("pixel data is left over when the image is complete");
}

}  // namespace bl::image
