#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "nogil.h"
#include "umap.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <class T, size_t Rank>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

void expect(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void compare(Array<const float, 2> queries, Array<const float, 2> block, int64_t first,
             Array<const int64_t, 2> candidates, Array<float, 2> out, float p, bl::Team& team) {
  expect(queries.shape(1) == block.shape(1), "the queries and the block differ in width");
  expect(candidates.shape(0) == queries.shape(0), "each query needs a row of candidates");
  expect(out.shape(0) == candidates.shape(0) && out.shape(1) == candidates.shape(1), "out has the wrong shape");
  const bl::NoGil released;
  bl::compare({queries.data(), block.data(), candidates.data(), out.data(), queries.shape(0), candidates.shape(1),
               block.shape(1), block.shape(0), first, p},
              team);
}

void sweep(Array<float, 2> points, Array<const int64_t, 1> starts, Array<const int32_t, 1> neighbors,
           Array<const float, 1> weights, float a, float b, float repulsion, float rate, uint64_t key, bl::Team& team) {
  const size_t count = points.shape(0), edges = neighbors.size();
  const int64_t* start = starts.data();
  expect(count <= INT32_MAX && starts.size() == count + 1 && weights.size() == edges, "the sizes do not agree");
  expect(start[0] == 0 && size_t(start[count]) == edges && std::is_sorted(start, start + count + 1),
         "starts must rise from 0 to the number of edges");
  uint32_t outside = 0;
  const int32_t* neighbor = neighbors.data();
  for (size_t edge = 0; edge < edges; ++edge) outside |= uint32_t(neighbor[edge]) >= uint32_t(count);
  expect(!outside, "a neighbour is not one of the points");
  const bl::NoGil released;
  bl::sweep({points.data(), count, points.shape(1), start, neighbors.data(), weights.data(), a, b}, repulsion, rate,
            key, team);
}

void make_regression(bl::Regression* self, std::vector<size_t> widths, float gain) {
  expect(bl::Regression::available(), "this CPU lacks AVX2 or FMA");
  expect(widths.size() >= 2, "a network needs an input and an output");
  for (size_t width : widths) {
    expect(width && width <= 1 << 16 && width % bl::Regression::kAlign == 0, "widths must be multiples of ALIGN");
  }
  new (self) bl::Regression(std::move(widths), gain);
}

void set_basis(bl::Regression& self, size_t layer, Array<const float, 2> basis) {
  expect(layer < self.widths().size() - 1, "there is no such layer");
  expect(basis.shape(0) == self.widths()[layer] + 1 && basis.shape(1) == basis.shape(0), "the basis does not fit");
  self.set_basis(layer, basis.data());
}

float step(bl::Regression& self, Array<float, 1> parameters, Array<const float, 2> inputs,
           Array<const float, 2> targets, float rate, float beta1, float beta2, float decay, bl::Team& team) {
  expect(parameters.size() == self.size(), "the parameters do not fit the widths");
  expect(inputs.shape(0) && inputs.shape(0) == targets.shape(0), "each of one or more inputs needs a target");
  expect(inputs.shape(1) <= self.widths().front() && targets.shape(1) <= self.widths().back(),
         "the inputs or targets are wider than the network");
  const bl::NoGil released;
  return self.step(parameters.data(), inputs.data(), inputs.shape(1), targets.data(), targets.shape(1), inputs.shape(0),
                   {rate, beta1, beta2, decay}, team);
}

}  // namespace

NB_MODULE(umap, m) {
  m.attr("ALIGN") = bl::Regression::kAlign;
  nb::class_<bl::Team>(m, "Team").def(nb::init<size_t>(), "size"_a);
  m.def("compare", compare, "queries"_a, "block"_a, "first"_a, "candidates"_a, "out"_a.noconvert(), "p"_a, "team"_a);
  m.def("sweep", sweep, "points"_a.noconvert(), "starts"_a, "neighbors"_a, "weights"_a, "a"_a, "b"_a, "repulsion"_a,
        "rate"_a, "key"_a, "team"_a);
  nb::class_<bl::Regression>(m, "Regression")
      .def("__init__", make_regression, "widths"_a, "gain"_a)
      .def_static("available", bl::Regression::available)
      .def("set_basis", set_basis, "layer"_a, "basis"_a)
      .def("step", step, "parameters"_a.noconvert(), "inputs"_a, "targets"_a, "rate"_a, "beta1"_a, "beta2"_a,
           "decay"_a, "team"_a);
}
