#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "media.h"
#include "nogil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bl::media {

namespace {

template <typename T, int kAxes>
using Array = nb::ndarray<T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;
using Levels = nb::ndarray<const uint8_t, nb::ndim<2>, nb::device::cpu>;
using Pixels = nb::ndarray<uint8_t, nb::shape<-1, -1, 3>, nb::device::cpu>;

constexpr size_t kWorthReleasing = 1 << 19;  // bytes

void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

const uint8_t* start_of(const nb::bytes& data) { return static_cast<const uint8_t*>(data.data()); }

void make(Spectrogram* self, Array<const float, 1> window, Array<const float, 2> filters, size_t hop, float factor,
          bool whisper) {
  check(window.size() >= 2 && filters.shape(1) == window.size() / 2 + 1 && hop, "the filters do not fit the window");
  new (self) Spectrogram(window.data(), window.size(), filters.data(), filters.shape(0), hop, factor, whisper);
}

bool run(const Spectrogram& self, Array<const float, 1> signal, Array<float, 2> out, bool portable) {
  check(out.shape(0) == self.bands.size() && out.shape(1) == signal.size() / self.hop, "the output does not fit");
  NoGil released;
  return self.run(signal.data(), signal.size(), out.data(), portable);
}

Plane plane_of(const Levels& levels, size_t height, size_t width) {
  check(levels.shape(0) >= height && levels.shape(1) >= width && levels.stride(1) == 1 && levels.stride(0) >= 0,
        "a plane is smaller than the output");
  return {levels.data(), size_t(levels.stride(0))};
}

void convert(Levels y, Levels u, Levels v, std::array<int16_t, 6> c, Pixels out) {
  const size_t height = out.shape(0), width = out.shape(1), rows = (height + 1) / 2;
  check(width % 2 == 0 && out.stride(2) == 1 && out.stride(1) == 3 && out.stride(0) >= 0, "the output's rows are odd");
  const Plane planes[] = {plane_of(y, height, width), plane_of(u, rows, width / 2), plane_of(v, rows, width / 2)};
  NoGil released;
  yuv_to_rgb(planes[0], planes[1], planes[2], {c[0], c[1], c[2], c[3], c[4], c[5]}, height, width, out.data(),
             size_t(out.stride(0)));
}

}  // namespace

}  // namespace bl::media

NB_MODULE(media, m) {
  using namespace bl::media;
  nb::class_<Spectrogram>(m, "Spectrogram")
      .def("__init__", &make)
      .def("run", &run, "signal"_a, "out"_a.noconvert(), nb::kw_only(), "portable"_a = false);
  m.def("crc16", [](const nb::bytes& data) {
    const uint8_t* start = start_of(data);
    const size_t size = data.size();
    bl::NoGil released(size >= kWorthReleasing);
    return crc16(start, size);
  });
  m.def("mp3_frame_ends", [](const nb::bytes& data, uint8_t second_byte, std::array<uint16_t, 256> sizes) {
    return mp3_frame_ends(start_of(data), data.size(), second_byte, sizes.data());
  });
  m.def("yuv_to_rgb", &convert, "y"_a, "u"_a, "v"_a, "colours"_a, "out"_a.noconvert());
}
