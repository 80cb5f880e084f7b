#include "chain.h"

namespace bl::image {

namespace {

constexpr double kLargestFactor = 1 << 16;  // keeps a level times a factor within an int

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

double within(double number, double least, double most) {
  require(least <= number && number <= most, "an operation's argument is out of range");
  return number;
}

int side(double number) { return int(within(number, 1, kLongestSide)); }

Axis axis_of(const double* numbers, int extent) {
  auto whole = [&](int i) { return int64_t(within(numbers[i], 0, double(kLongestSide) * kLongestSide)); };
  const Axis axis{whole(0), whole(1), whole(2), whole(3), side(numbers[4]), numbers[5] != 0};
  require(axis.length && axis.start + axis.length <= extent && axis.offset + axis.size <= axis.resized,
          "the crop does not lie in the image");
  return axis;
}

Span joined(Span span, const Axis& axis) {
  return {std::min(span.begin, int(axis.start)), std::max(span.end, int(axis.start + axis.length))};
}

class PixelRows final : public Rows {
 public:
  PixelRows(const Pixels& pixels, Span x, bool padded) : pixels_(pixels), x_(x), padded_(padded) {}

  const uint8_t* read(int y, uint8_t* __restrict rgbx) override {
    const int64_t step = pixels_.column, channel = pixels_.channels == 1 ? 0 : pixels_.channel, count = x_.size();
    const uint8_t* in = pixels_.line(0, y) + x_.begin * step;
    if (padded_) return in;
    int64_t i = 0;
    if (step == 3 && channel == 1) {
      for (; i < count - 1; ++i) std::memcpy(rgbx + 4 * i, in + 3 * i, 4);
    } else if (step == 1) {
      const uint8_t *green = in + channel, *blue = green + channel;
      for (; i < count; ++i) rgbx[4 * i] = in[i], rgbx[4 * i + 1] = green[i], rgbx[4 * i + 2] = blue[i], rgbx[4 * i + 3] = 0;
    }
    for (; i < count; ++i) {
      for (int c = 0; c < 3; ++c) rgbx[4 * i + c] = in[i * step + c * channel];
    }
    return rgbx;
  }

 private:
  const Pixels pixels_;
  const Span x_;
  const bool padded_;
};

bool is_colour(const Pixels& pixels) { return pixels.channels == 1 || pixels.channels == 3; }

}  // namespace

Chain::Resample Chain::resample_of(const Op& op, int height, int width) {
  return {Interpolation(int(within(op.numbers[0], kBilinear, kNearestExact))), axis_of(&op.numbers[1], height),
          axis_of(&op.numbers[7], width)};
}

void Chain::run(const Job* begin, const Job* end) {
  while (begin < end) {
    const Job& job = *begin++;
    if (job.jpeg) {
      while (begin < end && begin->jpeg == job.jpeg) ++begin;
      run_jpeg(&job, begin);
    } else {
      run_pixels(job, job.pixels, resample_of(job.ops[0], job.pixels.height, job.pixels.width), false);
    }
  }
}

void Chain::run_jpeg(const Job* begin, const Job* end) {
  Markers file(begin->jpeg, begin->jpeg_size);
  require(file.open(), "this is not a JPEG that the decoder takes");
  watch.lap(kTables);
  const int height = file.frame.height, width = file.frame.width;
  largest_ = std::max(largest_, size_t(height) * width);
  if (const Resample only = resample_of(begin->ops[0], height, width); end - begin == 1 && only.smooth()) {
    resizer_.plan(only.y, only.x, only.interpolation == kBicubic);
    jpeg_.decode(file, resizer_.columns(), resizer_.rows());
    return resize_and_finish(*begin, jpeg_, only);
  }

  Span y{height, 0}, x{width, 0};
  for (const Job* job = begin; job < end; ++job) {
    const Resample first = resample_of(job->ops[0], height, width);
    y = joined(y, first.y), x = joined(x, first.x);
  }
  jpeg_.decode(file, x, y);
  // A filter reads up to its number of taps past a row's end, and that is at most the row's length.
  const size_t row = 4 * size_t(x.size() + kSlack);
  const Pixels region{decoded_.uninitialised(row * (y.size() + 1)), y.size(), x.size(), 3, ptrdiff_t(row), 4, 1};
  for (int i = 0; i < y.size(); ++i) jpeg_.read(y.begin + i, region.line(0, i));
  watch.lap(kColor);
  for (const Job* job = begin; job < end; ++job) {
    Resample first = resample_of(job->ops[0], height, width);
    first.y.start -= y.begin, first.x.start -= x.begin;
    run_pixels(*job, region, first, true);
  }
}

void Chain::run_pixels(const Job& job, const Pixels& source, const Resample& first, bool padded) {
  if (first.smooth() && source.channels == 3) {
    resizer_.plan(first.y, first.x, first.interpolation == kBicubic);
    PixelRows rows(source, resizer_.columns(), padded);
    return resize_and_finish(job, rows, first);
  }
  resample(source, first);
  finish(job);
}

void Chain::resize_and_finish(const Job& job, Rows& rows, const Resample& first) {
  const Pixels& out = job.out;
  const bool fits = out.height == first.y.size && out.width == first.x.size && out.channels == 3;
  if (job.count == 1 && !job.conversion.table && fits && Resizer::can_write(out)) return resizer_.run(rows, out);
  resizer_.run(rows, next(first.y.size, first.x.size, 3));
  finish(job);
}

void Chain::resample(const Pixels& source, const Resample& step) {
  if (step.smooth() && (step.y.length != step.y.resized || step.x.length != step.x.resized)) {
    require(is_colour(source), "only grey and RGB can be interpolated");
    resizer_.plan(step.y, step.x, step.interpolation == kBicubic);
    PixelRows rows(source, resizer_.columns(), false);
    resizer_.run(rows, next(step.y.size, step.x.size, 3));
    image_.channels = source.channels;
  } else {
    const Planes& out = next(step.y.size, step.x.size, source.channels);
    resize_nearest(source, step.y, step.x, step.interpolation == kNearestExact, out, scratch_);
    watch.lap(kResize);
  }
}

void Chain::finish(const Job& job) {
  levels_.reset();
  for (size_t i = 1; i < job.count; ++i) apply(job.ops[i]);
  const Pixels& out = job.out;
  require(out.height == image_.height && out.width == image_.width &&
              (out.channels == image_.channels || image_.channels == 1),
          "the output does not have the result's shape");
  levels_.store(image_, job.conversion, out, scratch_.wide);
  watch.lap(kStore);
}

void Chain::apply(const Op& op) {
  const Planes in = image_;
  const double* numbers = op.numbers.data();
  const bool wide = scratch_.wide;
  auto factor = [&] { return float(within(numbers[0], 0, kLargestFactor)); };
  auto place = [&](int i) { return within(numbers[i], -2.0 * kLongestSide, 2.0 * kLongestSide); };
  auto same_size = [&]() -> const Planes& { return next(in.height, in.width, in.channels); };
  require(op.code <= kWarp || is_colour(in), "only grey and RGB have colours to change");
  if (op.code <= kHue || op.code == kContrast) levels_.apply(in);

  switch (op.code) {
    case kResample: return resample(in, resample_of(op, in.height, in.width));
    case kPad:
      pad(in, int(place(1)), int(place(2)), Border(int(within(numbers[0], 0, 3))), op.fill,
          next(side(numbers[3]), side(numbers[4]), in.channels), scratch_);
      break;
    case kWarp:
      for (int i : {1, 2, 4, 5}) within(numbers[i], -16, 16);
      place(3), place(6);
      warp(in, numbers + 1, numbers[0] == double(kBilinear), op.fill, same_size(), scratch_);
      break;
    case kBlur: blur(in, side(numbers[0]), side(numbers[1]), within(numbers[2], 1e-100, 1e100), same_size(), scratch_); break;
    case kSharpen: sharpen(in, factor(), same_size(), scratch_); break;
    case kSaturate:
      if (in.channels == 3) saturate(in, factor(), wide);
      break;
    case kHue:
      if (in.channels == 3) turn_hue(in, within(numbers[0], -1, 1), wide);
      break;
    case kBrightness: levels_.blend(factor(), 0); break;
    case kContrast: levels_.blend(factor(), mean_grey(in, wide)); break;
    case kPosterize: levels_.posterize(int(within(numbers[0], 0, 8))); break;
    case kSolarize: levels_.solarize(place(0)); break;
    case kAutocontrast: levels_.autocontrast(in, wide); break;
    default: levels_.equalize(in);
  }
  watch.lap(op.code <= kWarp ? kMove : op.code <= kSharpen ? kConvolve : kTint);
}

const Planes& Chain::next(int height, int width, int channels) {
  largest_ = std::max(largest_, size_t(height) * width);
  return image_ = Planes(buffers_[turn_ ^= 1], height, width, channels);
}

}  // namespace bl::image
