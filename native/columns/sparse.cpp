// Dense rows from matrices in compressed sparse row form.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <complex>
#include <vector>

#include "buffers.h"
#include "nogil.h"

namespace bl {
namespace {

struct Matrix {
  std::string_view starts, columns, values;
};

template <class T>
T item(std::string_view items, size_t at) {
  T value;
  memcpy(&value, items.data() + at * sizeof value, sizeof value);
  return value;
}

// Values with the same place add up, as in SciPy.
template <class T>
void scatter(const std::vector<Matrix>& matrices, const Indices& which, const Indices& rows, std::string_view target) {
  const size_t count = rows.size(), width = target.size() / count / sizeof(T);
  for (size_t i = 0; i < count; ++i) {
    check(size_t(which(i)) < matrices.size() && rows(i) >= 0);
    const Matrix& matrix = matrices[which(i)];
    check(size_t(rows(i)) + 1 < matrix.starts.size() / 8);
    const uint64_t start = item<uint64_t>(matrix.starts, rows(i)), stop = item<uint64_t>(matrix.starts, rows(i) + 1);
    check(start <= stop && stop <= std::min(matrix.columns.size() / 4, matrix.values.size() / sizeof(T)));
    T* const row = reinterpret_cast<T*>(const_cast<char*>(target.data())) + i * width;
    std::fill_n(row, width, T());
    for (uint64_t at = start; at < stop; ++at) {
      const uint32_t column = item<uint32_t>(matrix.columns, at);
      check(column < width);
      if constexpr (std::is_same_v<T, bool>)
        row[column] |= matrix.values[at] != 0;
      else
        row[column] += item<T>(matrix.values, at);
    }
  }
}

void take_sparse(nb::list chunks, Indices which, Indices rows, nb::handle out, char kind, int size) {
  Buffers buffers;
  std::vector<Matrix> matrices;
  for (nb::handle chunk : chunks) matrices.push_back({buffers.add(chunk[0]), buffers.add(chunk[1]), buffers.add(chunk[2])});
  const std::string_view target = buffers.add(out, PyBUF_WRITABLE);
  check(which.size() == rows.size());
  if (!rows.size()) return;
  const auto run = kind == 'b'   ? scatter<bool>
                   : kind == 'f' ? (size == 4 ? scatter<float> : scatter<double>)
                   : kind == 'c' ? (size == 8 ? scatter<std::complex<float>> : scatter<std::complex<double>>)
                   : size == 1   ? scatter<uint8_t>
                   : size == 2   ? scatter<uint16_t>
                   : size == 4   ? scatter<uint32_t>
                                 : scatter<uint64_t>;
  NoGil unlocked(target.size() > kKeepGilBytes);
  run(matrices, which, rows, target);
}

}  // namespace

void bind_sparse(nb::module_& module) { module.def("take_sparse", take_sparse); }

}  // namespace bl
