// Runs the operations that Python has planned for an image, from its source to its place in the batch.
#pragma once

#include "jpeg.h"
#include "kernels.h"

namespace bl::image {

// `_native/image.pyi` lists each one's arguments.
enum Code { kResample, kPad, kWarp, kBlur, kSharpen, kSaturate, kHue, kBrightness, kContrast, kPosterize, kSolarize,
            kAutocontrast, kEqualize, kCodes };

enum Interpolation { kBilinear, kBicubic, kNearest, kNearestExact };

struct Op {
  Code code;
  std::array<double, 13> numbers;
  Fill fill;
};

struct Job {
  const uint8_t* jpeg;  // or null, for `pixels`
  size_t jpeg_size;
  Pixels pixels;
  const Op* ops;  // the first is a kResample
  size_t count;
  Conversion conversion;
  Pixels out;
};

// One serves a thread for many images in turn, and keeps its memory between them.
class Chain {
 public:
  explicit Chain(bool wide) : jpeg_(wide, watch), resizer_(wide, watch) { scratch_.wide = wide; }

  // Jobs that follow one another with the same JPEG share its decoding.
  void run(const Job* begin, const Job* end);
  // The pixels of the largest image so far, which says how much memory is being kept.
  size_t largest() const { return largest_; }

  Stopwatch watch;

 private:
  struct Resample {
    Interpolation interpolation;
    Axis y, x;
    bool smooth() const { return interpolation == kBilinear || interpolation == kBicubic; }
  };

  static Resample resample_of(const Op& op, int height, int width);
  void run_jpeg(const Job* begin, const Job* end);
  // `padded` pixels have four bytes each, and kSlack more after each row.
  void run_pixels(const Job& job, const Pixels& source, const Resample& first, bool padded);
  void resize_and_finish(const Job& job, Rows& rows, const Resample& first);
  void resample(const Pixels& source, const Resample& step);
  void finish(const Job& job);
  void apply(const Op& op);
  // Makes `image_` new planes, in the buffer that it is not in.
  const Planes& next(int height, int width, int channels);

  Jpeg jpeg_;
  Resizer resizer_;
  Scratch scratch_;
  Levels levels_;
  Planes image_{};
  Buffer<uint8_t> buffers_[2], decoded_;
  int turn_ = 0;
  size_t largest_ = 0;
};

}  // namespace bl::image
