#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "jpeg.h"
#include "nogil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bl::image {

namespace {

using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::device::cpu>;
using Batch = nb::ndarray<uint8_t, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using AxisTuple = std::array<int64_t, 4>;
using Job = std::tuple<std::variant<nb::bytes, Pixels>, AxisTuple, AxisTuple, bool>;

// Keeps every product of a side and a small factor within an int.
constexpr int64_t kLongestSide = 1 << 24;

class PixelRows final : public Rows {
 public:
  PixelRows(const Pixels& pixels, Span x) : pixels_(pixels), x_(x) {}

  void read(int y, uint8_t* __restrict rgbx) override {
    const int64_t step = pixels_.stride(1), channel = pixels_.stride(2), count = x_.size();
    const uint8_t* in = pixels_.data() + y * pixels_.stride(0) + x_.begin * step;
    int64_t i = 0;
    if (step == 3 && channel == 1) {
      for (; i < count - 1; ++i) std::memcpy(rgbx + 4 * i, in + 3 * i, 4);
    }
    for (; i < count; ++i) {
      for (int c = 0; c < 3; ++c) rgbx[4 * i + c] = in[i * step + c * channel];
    }
  }

 private:
  const Pixels& pixels_;
  const Span x_;
};

Markers markers_of(const nb::bytes& data) { return {static_cast<const uint8_t*>(data.data()), data.size()}; }

Axis checked(const AxisTuple& numbers, int64_t extent, int size) {
  auto [start, length, resized, offset] = numbers;
  bool inside = extent <= kLongestSide && start >= 0 && length >= 1 && length <= extent - start;
  bool overlaps = resized >= 1 && resized <= kLongestSide * kLongestSide && offset > -size && offset < resized;
  if (!inside || !overlaps) throw std::invalid_argument("the crop does not lie in the image");
  return {start, length, resized, offset};
}

std::optional<std::pair<int, int>> jpeg_size(const nb::bytes& data) {
  Markers markers = markers_of(data);
  if (!markers.open()) return std::nullopt;
  return std::pair(markers.frame.height, markers.frame.width);
}

std::array<double, kStages> render(const std::vector<Job>& jobs, Batch out, bool bicubic, bool channels_first,
                                   bool portable, bool timed) {
  const size_t height = out.shape(channels_first ? 2 : 1), width = out.shape(channels_first ? 3 : 2);
  if (out.shape(0) != jobs.size() || out.shape(channels_first ? 1 : 3) != 3 || !height || !width ||
      std::max(height, width) > kLongestSide) {
    throw std::invalid_argument("the output must have one RGB image for each job");
  }
  const Format format{int(width), int(height), bicubic, channels_first};
  std::vector<std::optional<Markers>> files;
  for (const Job& job : jobs) {
    auto* data = std::get_if<nb::bytes>(&std::get<0>(job));
    files.push_back(data ? std::optional(markers_of(*data)) : std::nullopt);
  }

  NoGil released;
  const bool wide = has_wide() && !portable;
  Stopwatch watch(timed);
  Resizer resizer(format, wide, watch);
  auto jpeg = std::make_unique<Jpeg>(wide, watch);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto& [source, y, x, flip] = jobs[i];
    uint8_t* target = out.data() + i * height * width * 3;
    if (auto& file = files[i]) {
      if (!file->open()) throw std::invalid_argument("this is not a JPEG that the decoder takes");
      watch.lap(kTables);
      resizer.plan(checked(x, file->frame.width, format.width), checked(y, file->frame.height, format.height), flip);
      jpeg->decode(*file, resizer.columns(), resizer.rows());
      resizer.run(*jpeg, target);
    } else {
      const Pixels& pixels = std::get<Pixels>(source);
      resizer.plan(checked(x, pixels.shape(1), format.width), checked(y, pixels.shape(0), format.height), flip);
      PixelRows rows(pixels, resizer.columns());
      resizer.run(rows, target);
    }
  }
  return watch.seconds;
}

}  // namespace

}  // namespace bl::image

NB_MODULE(image, m) {
  using namespace bl::image;
  nb::exception<Damaged>(m, "Damaged", PyExc_ValueError);
  m.def("jpeg_size", &jpeg_size, "data"_a);
  m.def("render", &render, "jobs"_a, "out"_a.noconvert(), nb::kw_only(), "bicubic"_a = false,
        "channels_first"_a = false, "portable"_a = false, "timed"_a = false);
}
