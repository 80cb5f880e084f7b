// The hot loops of batchline.umap, on plain buffers whose sizes and indices module.cpp has checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

#include "team.h"

namespace bl {

// out[i][j] = the Minkowski distance of order p from queries[i] to the row numbered candidates[i][j], for the
// candidates among the rows first … first + rows - 1 that `block` holds.
struct Comparison {
  const float *queries, *block;
  const int64_t* candidates;
  float* out;
  size_t count, each, width, rows;
  int64_t first;
  float p;
};
void compare(const Comparison& job, Team& team);

// Points with a weighted graph on them in compressed rows, and the kernel 1 / (1 + a d ** 2b).
struct Layout {
  float* points;
  size_t count, dims;
  const int64_t* starts;
  const int32_t* neighbors;
  const float* weights;
  float a, b;
};
// Moves every point once: toward its neighbours, and away from a few random points.
void sweep(const Layout& layout, float repulsion, float rate, uint64_t key, Team& team);

// A wide load that straddles two cache lines costs as much as two.
template <class T>
struct LineAligned {
  using value_type = T;
  LineAligned() = default;
  template <class Other>
  LineAligned(LineAligned<Other>) {}
  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t(64))); }
  void deallocate(T* values, size_t) { ::operator delete(values, std::align_val_t(64)); }
  bool operator==(LineAligned) const { return true; }
  bool operator!=(LineAligned) const { return false; }
};
using Floats = std::vector<float, LineAligned<float>>;

struct Adam {
  float rate, beta1, beta2, decay;
};

// Fits a ReLU network to targets under the loss log(1 + squared distance). Its parameters are the caller's buffer: for
// each layer, a row of weights for each input and then a row of biases.
class Regression {
 public:
  static constexpr size_t kAlign = 16;  // every width is a multiple of this
  static bool available();

  // The last layer's values times `gain` are the network's output.
  Regression(std::vector<size_t> widths, float gain);
  size_t size() const { return offsets_.back(); }
  const std::vector<size_t>& widths() const { return widths_; }
  // Adam then scales a layer's steps along these orthonormal rows, each as long as its inputs and the bias.
  void set_basis(size_t layer, const float* basis);
  // One AdamW step; returns the mean loss before it. Inputs and targets may be narrower than the network.
  float step(float* parameters, const float* inputs, size_t input_width, const float* targets, size_t target_width,
             size_t rows, const Adam& adam, Team& team);

 private:
  static constexpr size_t kShareRows = 128;
  // The rows that one task takes, with what it computes from them.
  struct Share {
    std::vector<Floats> values;
    Floats error, next_error, gradient;
    float loss;
  };

  void differentiate(Share& share, const float* parameters, const float* targets, size_t target_width, size_t rows,
                     float weight) const;
  void update(float* parameters, size_t layer, size_t shares, const Adam& adam);
  void transpose(const float* parameters, size_t layer);

  std::vector<size_t> widths_, offsets_;
  float gain_;
  size_t steps_ = 0;
  Floats mean_, square_, rotated_, transposed_;
  std::vector<Floats> bases_;  // by layer; empty for the plain axes
  std::vector<Share> shares_;
};

}  // namespace bl
