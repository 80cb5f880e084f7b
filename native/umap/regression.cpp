// A small network's training step. Its matrices fit in a core's cache and are too small to split between threads, so
// each thread takes whole rows of the batch through all the layers.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "umap.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define BL_FMA __attribute__((target("avx2,fma")))
#define BL_AVX512 __attribute__((target("avx512f")))

namespace bl {
namespace {

// The moments of a unit that has fallen silent decay into denormal numbers, which are slow.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
};

// out (rows × width) = left (rows × depth, with these strides) times right (depth × width).
struct Product {
  const float* left;
  size_t row_stride, depth_stride;
  const float* right;
  float* out;
  size_t rows, depth, width;
  const float* bias = nullptr;  // added to every row
  bool relu = false;
  const float* gate = nullptr;  // out is zero where this, of the same shape, is not positive
};

template <int Rows>
BL_FMA inline void multiply_tile(const Product& job, size_t row, size_t column) {
  const __m256 zero = _mm256_setzero_ps();
  const size_t row_stride = job.row_stride, depth_stride = job.depth_stride, width = job.width;
  __m256 sums[2 * Rows];
#pragma GCC unroll 12
  for (int s = 0; s < 2 * Rows; ++s) sums[s] = job.bias ? _mm256_loadu_ps(job.bias + column + s % 2 * 8) : zero;
  const float *left = job.left + row * row_stride, *right = job.right + column;
  for (size_t k = job.depth; k; --k, left += depth_stride, right += width) {
    const __m256 low = _mm256_loadu_ps(right), high = _mm256_loadu_ps(right + 8);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const __m256 factor = _mm256_set1_ps(left[r * row_stride]);
      sums[2 * r] = _mm256_fmadd_ps(factor, low, sums[2 * r]);
      sums[2 * r + 1] = _mm256_fmadd_ps(factor, high, sums[2 * r + 1]);
    }
  }
#pragma GCC unroll 12
  for (int s = 0; s < 2 * Rows; ++s) {
    const size_t at = (row + s / 2) * width + column + s % 2 * 8;
    __m256 value = job.relu ? _mm256_max_ps(zero, sums[s]) : sums[s];
    if (job.gate) value = _mm256_and_ps(value, _mm256_cmp_ps(_mm256_loadu_ps(job.gate + at), zero, _CMP_GT_OQ));
    _mm256_storeu_ps(job.out + at, value);
  }
}

// The same sums in the same order as `multiply_tile`, so the results do not depend on the CPU.
constexpr size_t kWideRows = 8, kWideColumns = 48;
template <int Rows>
BL_AVX512 void multiply_wide_tile(const Product& job, size_t row, size_t column) {
  const __m512 zero = _mm512_setzero_ps();
  const size_t row_stride = job.row_stride, depth_stride = job.depth_stride, width = job.width;
  __m512 sums[3 * Rows];
#pragma GCC unroll 24
  for (int s = 0; s < 3 * Rows; ++s) sums[s] = job.bias ? _mm512_loadu_ps(job.bias + column + s % 3 * 16) : zero;
  const float *left = job.left + row * row_stride, *right = job.right + column;
  for (size_t k = job.depth; k; --k, left += depth_stride, right += width) {
    const __m512 parts[] = {_mm512_loadu_ps(right), _mm512_loadu_ps(right + 16), _mm512_loadu_ps(right + 32)};
#pragma GCC unroll 24
    for (int s = 0; s < 3 * Rows; ++s) {
      sums[s] = _mm512_fmadd_ps(_mm512_set1_ps(left[s / 3 * row_stride]), parts[s % 3], sums[s]);
    }
  }
  const float* gate = job.gate;
  float* out = job.out;
  const bool relu = job.relu;
#pragma GCC unroll 24
  for (int s = 0; s < 3 * Rows; ++s) {
    const size_t at = (row + s / 3) * width + column + s % 3 * 16;
    const __mmask16 open = gate ? _mm512_cmp_ps_mask(_mm512_loadu_ps(gate + at), zero, _CMP_GT_OQ) : 0xffff;
    _mm512_storeu_ps(out + at, relu ? _mm512_maskz_max_ps(open, zero, sums[s]) : _mm512_maskz_mov_ps(open, sums[s]));
  }
}

BL_FMA void multiply(const Product& job) {
  size_t column = 0;
  for (; __builtin_cpu_supports("avx512f") && column + kWideColumns <= job.width; column += kWideColumns) {
    size_t row = 0;
    for (; row + kWideRows <= job.rows; row += kWideRows) multiply_wide_tile<kWideRows>(job, row, column);
    for (; row < job.rows; ++row) multiply_wide_tile<1>(job, row, column);
  }
  for (; column < job.width; column += Regression::kAlign) {
    size_t row = 0;
    for (; row + 6 <= job.rows; row += 6) multiply_tile<6>(job, row, column);
    for (; row + 2 <= job.rows; row += 2) multiply_tile<2>(job, row, column);
    if (row < job.rows) multiply_tile<1>(job, row, column);
  }
}

BL_FMA void add(float* __restrict total, const float* __restrict part, size_t count) {
  for (size_t i = 0; i < count; ++i) total[i] += part[i];
}

// Replaces the gradient with the step that Adam takes for it.
BL_FMA void adam_step(float* gradient, float* mean, float* square, size_t count, const Adam adam, size_t step) {
  const float rate = adam.rate / float(1 - std::pow(double(adam.beta1), double(step)));
  const float unbias = 1 / float(1 - std::pow(double(adam.beta2), double(step)));
  for (size_t i = 0; i < count; i += 8) {
    const __m256 g = _mm256_loadu_ps(gradient + i);
    const __m256 m = adam.beta1 * _mm256_loadu_ps(mean + i) + (1 - adam.beta1) * g;
    const __m256 v = adam.beta2 * _mm256_loadu_ps(square + i) + (1 - adam.beta2) * g * g;
    _mm256_storeu_ps(mean + i, m);
    _mm256_storeu_ps(square + i, v);
    _mm256_storeu_ps(gradient + i, rate * m / (_mm256_sqrt_ps(v * unbias) + 1e-8f));
  }
}

BL_FMA void descend(float* __restrict values, const float* __restrict step, size_t count, float kept) {
  for (size_t i = 0; i < count; ++i) values[i] = kept * values[i] - step[i];
}

}  // namespace

bool Regression::available() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

Regression::Regression(std::vector<size_t> widths, float gain)
    : widths_(std::move(widths)), offsets_{0}, gain_(gain) {
  for (size_t layer = 0; layer + 1 < widths_.size(); ++layer) {
    offsets_.push_back(offsets_.back() + (widths_[layer] + 1) * widths_[layer + 1]);
  }
  mean_ = square_ = rotated_ = transposed_ = Floats(size());
  bases_.resize(widths_.size() - 1);
}

void Regression::set_basis(size_t layer, const float* basis) {
  const size_t in = widths_[layer] + 1, out = widths_[layer + 1], at = offsets_[layer];
  // The moments are carried over: `turn` has each new axis in terms of the old ones.
  Floats turn(in * in), &old = bases_[layer];
  for (size_t i = 0; i < in; ++i) {
    if (old.empty()) std::copy_n(basis + i * in, in, &turn[i * in]);
    for (size_t j = 0; j < in && !old.empty(); ++j) {
      turn[i * in + j] = std::transform_reduce(basis + i * in, basis + (i + 1) * in, &old[j * in], 0.0f);
    }
  }
  for (Floats* moment : {&mean_, &square_}) {
    multiply({turn.data(), in, 1, &(*moment)[at], &rotated_[at], in, in, out});
    std::copy_n(&rotated_[at], in * out, &(*moment)[at]);
    for (float& value : turn) value *= value;
  }
  old.assign(basis, basis + in * in);
}

float Regression::step(float* parameters, const float* inputs, size_t input_width, const float* targets,
                       size_t target_width, size_t rows, const Adam& adam, Team& team) {
  const size_t layers = widths_.size() - 1, shares = (rows + kShareRows - 1) / kShareRows;
  while (shares_.size() < shares) {
    Share share{};
    for (size_t width : widths_) share.values.emplace_back(kShareRows * width);
    share.error.resize(kShareRows * *std::max_element(widths_.begin(), widths_.end()));
    share.next_error = share.error;
    share.gradient.resize(size());
    shares_.push_back(std::move(share));
  }
  if (steps_++ == 0) {
    for (size_t layer = 0; layer < layers; ++layer) transpose(parameters, layer);
  }
  team.run(shares, [&](size_t task) {
    const FlushDenormals flush;
    const size_t first = task * kShareRows, count = std::min(kShareRows, rows - first);
    for (size_t row = 0; row < count; ++row) {
      std::copy_n(inputs + (first + row) * input_width, input_width, &shares_[task].values[0][row * widths_[0]]);
    }
    differentiate(shares_[task], parameters, targets + first * target_width, target_width, count, 1.0f / rows);
  });
  team.run(layers, [&](size_t layer) {
    const FlushDenormals flush;
    update(parameters, layer, shares, adam);
    transpose(parameters, layer);
  });
  float loss = 0;
  for (size_t task = 0; task < shares; ++task) loss += shares_[task].loss;
  return loss / rows;
}

void Regression::differentiate(Share& share, const float* parameters, const float* targets, size_t target_width,
                               size_t rows, float weight) const {
  const size_t layers = widths_.size() - 1, last = widths_.back();
  for (size_t layer = 0; layer < layers; ++layer) {
    const size_t in = widths_[layer], out = widths_[layer + 1];
    const float* weights = parameters + offsets_[layer];
    multiply({share.values[layer].data(), in, 1, weights, share.values[layer + 1].data(), rows, in, out,
              weights + in * out, layer + 1 < layers});
  }

  share.loss = 0;
  std::fill_n(share.error.begin(), rows * last, 0.0f);
  for (size_t row = 0; row < rows; ++row) {
    float* error = &share.error[row * last];
    float squared = 0;
    for (size_t axis = 0; axis < target_width; ++axis) {
      error[axis] = gain_ * share.values[layers][row * last + axis] - targets[row * target_width + axis];
      squared += error[axis] * error[axis];
    }
    share.loss += std::log(1 + squared);
    for (size_t axis = 0; axis < target_width; ++axis) error[axis] *= 2 * gain_ * weight / (1 + squared);
  }

  for (size_t layer = layers; layer--;) {
    const size_t in = widths_[layer], out = widths_[layer + 1];
    const float *values = share.values[layer].data(), *error = share.error.data();
    float* gradient = &share.gradient[offsets_[layer]];
    multiply({values, 1, in, error, gradient, in, rows, out});
    std::fill_n(gradient + in * out, out, 0.0f);
    for (size_t row = 0; row < rows; ++row) add(gradient + in * out, error + row * out, out);
    if (layer == 0) break;
    multiply({error, out, 1, &transposed_[offsets_[layer]], share.next_error.data(), rows, out, in, nullptr, false,
              values});
    share.error.swap(share.next_error);
  }
}

void Regression::update(float* parameters, size_t layer, size_t shares, const Adam& adam) {
  const size_t at = offsets_[layer], count = offsets_[layer + 1] - at;
  float* gradient = &shares_[0].gradient[at];
  for (size_t task = 1; task < shares; ++task) add(gradient, &shares_[task].gradient[at], count);
  const size_t in = widths_[layer] + 1, out = widths_[layer + 1];
  const Floats& basis = bases_[layer];
  float* step = basis.empty() ? gradient : &rotated_[at];
  if (!basis.empty()) multiply({basis.data(), in, 1, gradient, step, in, in, out});
  adam_step(step, &mean_[at], &square_[at], count, adam, steps_);
  if (!basis.empty()) multiply({basis.data(), 1, in, step, gradient, in, in, out});
  descend(parameters + at, gradient, count, 1 - adam.rate * adam.decay);
}

void Regression::transpose(const float* parameters, size_t layer) {
  const size_t in = widths_[layer], out = widths_[layer + 1];
  const float* from = parameters + offsets_[layer];
  float* to = &transposed_[offsets_[layer]];
  for (size_t i = 0; i < in; i += 4) {
    for (size_t o = 0; o < out; o += 4) {
      __m128 tile[4];
      for (size_t k = 0; k < 4; ++k) tile[k] = _mm_loadu_ps(from + (i + k) * out + o);
      _MM_TRANSPOSE4_PS(tile[0], tile[1], tile[2], tile[3]);
      for (size_t k = 0; k < 4; ++k) _mm_storeu_ps(to + (o + k) * in + i, tile[k]);
    }
  }
}

}  // namespace bl

#else

namespace bl {

// Elsewhere PyTorch takes these steps, and module.cpp refuses to make a Regression.
bool Regression::available() { return false; }
Regression::Regression(std::vector<size_t>, float gain) : gain_(gain) {}
void Regression::set_basis(size_t, const float*) {}
float Regression::step(float*, const float*, size_t, const float*, size_t, size_t, const Adam&, Team&) { return NAN; }

}  // namespace bl

#endif
