#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "chain.h"
#include "nogil.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bl::image {

namespace {

using Source = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;
using Table = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Target = nb::ndarray<nb::ndim<3>, nb::device::cpu>;
using JobTuple = std::tuple<std::variant<nb::bytes, Source>, nb::list, nb::object, Target>;

// A thread keeps its scratch memory for the next call, unless an image had more pixels than this.
constexpr size_t kMostKept = 1 << 22;

template <typename Array>
Pixels pixels_of(const Array& array) {
  if (!array.size() || std::max(array.shape(0), array.shape(1)) > kLongestSide || array.shape(2) > kMostChannels) {
    throw std::invalid_argument("an image must be height × width × channels, and not empty");
  }
  const ptrdiff_t size = array.itemsize();
  auto* data = static_cast<uint8_t*>(const_cast<void*>(static_cast<const void*>(array.data())));
  return {data, int(array.shape(0)), int(array.shape(1)), int(array.shape(2)),
          array.stride(0) * size, array.stride(1) * size, array.stride(2) * size};
}

Op op_of(nb::handle handle) {
  const auto items = nb::cast<nb::tuple>(handle);
  Op op{};
  const int code = items.size() && items.size() <= op.numbers.size() + 1 ? nb::cast<int>(items[0]) : -1;
  if (code < 0 || code >= kCodes) throw std::invalid_argument("there is no such operation");
  op.code = Code(code);
  for (size_t i = 1; i < items.size(); ++i) {
    if (nb::isinstance<nb::bytes>(items[i])) {
      const auto fill = nb::borrow<nb::bytes>(items[i]);
      std::memcpy(op.fill.data(), fill.data(), std::min(fill.size(), op.fill.size()));
    } else {
      op.numbers[i - 1] = nb::cast<double>(items[i]);
    }
  }
  return op;
}

// `ops` has room for the job's, so pointers into it stay valid.
Job job_of(const JobTuple& given, std::vector<Op>& ops) {
  const auto& [source, steps, table, out] = given;
  Job job{};
  if (auto* data = std::get_if<nb::bytes>(&source)) {
    job.jpeg = static_cast<const uint8_t*>(data->data()), job.jpeg_size = data->size();
  } else {
    job.pixels = pixels_of(std::get<Source>(source));
  }
  for (nb::handle step : steps) {
    if (ops.size() == ops.capacity()) throw std::invalid_argument("the operations changed while they were read");
    ops.push_back(op_of(step)), ++job.count;
  }
  job.ops = ops.data() + ops.size() - job.count;
  if (!job.count || job.ops[0].code != kResample) throw std::invalid_argument("the first operation must resample");
  job.out = pixels_of(out), job.conversion.size = int(out.itemsize());
  bool fits = job.conversion.size == 1;
  if (!table.is_none()) {
    const auto items = nb::cast<Table>(table, false);
    job.conversion.table = items.data();
    job.conversion.formula = items.shape(1) == 3 && items.dtype() == nb::dtype<float>();
    fits = items.shape(0) == out.shape(2) && items.itemsize() == out.itemsize() &&
           (job.conversion.formula || items.shape(1) == 256);
  }
  if (!fits || 8 % job.conversion.size) throw std::invalid_argument("the output does not have the table's type and channels");
  return job;
}

std::optional<std::pair<int, int>> jpeg_size(const nb::bytes& data) {
  Markers markers(static_cast<const uint8_t*>(data.data()), data.size());
  if (!markers.open()) return std::nullopt;
  return std::pair(markers.frame.height, markers.frame.width);
}

std::array<double, kStages> render(const std::vector<JobTuple>& given, bool portable, bool timed) {
  size_t count = 0;
  for (const JobTuple& job : given) count += std::get<1>(job).size();
  std::vector<Op> ops;
  ops.reserve(count);
  std::vector<Job> jobs;
  jobs.reserve(given.size());
  for (const JobTuple& job : given) jobs.push_back(job_of(job, ops));

  NoGil released;
  const bool wide = has_wide() && !portable;
  thread_local std::unique_ptr<Chain> kept[2];
  auto chain = kept[wide] ? std::move(kept[wide]) : std::make_unique<Chain>(wide);
  chain->watch = Stopwatch(timed);
  chain->run(jobs.data(), jobs.data() + jobs.size());
  const auto seconds = chain->watch.seconds;
  if (chain->largest() <= kMostKept) kept[wide] = std::move(chain);
  return seconds;
}

template <typename Item>
void mix(nb::ndarray<const Item, nb::ndim<2>, nb::c_contig, nb::device::cpu> in, float share,
         nb::ndarray<Item, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
  if (in.shape(0) != out.shape(0) || in.shape(1) != out.shape(1) || !(0 <= share && share <= 1)) {
    throw std::invalid_argument("the output must be like the input, and the share in 0 … 1");
  }
  NoGil released;
  mix_rows(in.data(), in.shape(0), in.shape(1), share, out.data(), has_wide());
}

bool unfilter_rows(const nb::bytes& data, nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
  const size_t rows = out.shape(0), size = out.shape(1);
  if (!size || data.size() != rows * (size + 1)) return false;
  const auto* in = static_cast<const uint8_t*>(data.data());
  NoGil released;
  return unfilter(in, rows, size, out.data());
}

}  // namespace

}  // namespace bl::image

NB_MODULE(image, m) {
  using namespace bl::image;
  nb::exception<Damaged>(m, "Damaged", PyExc_ValueError);
  m.def("jpeg_size", &jpeg_size, "data"_a);
  m.def("render", &render, "jobs"_a.noconvert(), nb::kw_only(), "portable"_a = false, "timed"_a = false);
  m.def("mix_rows", &mix<float>, "rows"_a.noconvert(), "share"_a, "out"_a.noconvert());
  m.def("mix_rows", &mix<uint8_t>, "rows"_a.noconvert(), "share"_a, "out"_a.noconvert());
  m.def("unfilter", &unfilter_rows, "data"_a, "out"_a.noconvert());
  const char* names[] = {"RESAMPLE",   "PAD",      "WARP",      "BLUR",     "SHARPEN",      "SATURATE", "HUE",
                         "BRIGHTNESS", "CONTRAST", "POSTERIZE", "SOLARIZE", "AUTOCONTRAST", "EQUALIZE"};
  static_assert(std::size(names) == kCodes);
  for (int code = 0; code < kCodes; ++code) m.attr(names[code]) = code;
}
