// Each lane of a vector holds another frame, so every step is plain arithmetic, for any size of window.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu.h"
#include "media.h"

#pragma GCC diagnostic ignored "-Wpsabi"  // vectors pass only between inlined functions

namespace bl::media {

namespace {

constexpr size_t kLanes = 8;
constexpr float kFloor = 1e-10f;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

struct alignas(4 * kLanes) Complex {
  Floats re, im;
};

BL_INLINE Complex operator+(const Complex& a, const Complex& b) { return {a.re + b.re, a.im + b.im}; }
BL_INLINE Complex operator-(const Complex& a, const Complex& b) { return {a.re - b.re, a.im - b.im}; }
BL_INLINE Complex operator*(const Complex& a, float b) { return {a.re * b, a.im * b}; }
BL_INLINE Complex operator*(const Complex& a, std::complex<float> b) {
  return {a.re * b.real() - a.im * b.imag(), a.re * b.imag() + a.im * b.real()};
}
BL_INLINE Complex times_i(const Complex& a) { return {-a.im, a.re}; }

// One stage of Stockham's transform, after stages whose radices multiply to `done`. kRadix is 0 for any odd `radix`.
template <size_t kRadix>
BL_INLINE void stage(const Spectrogram& plan, size_t radix, size_t done, const Complex* __restrict from,
                     Complex* __restrict to) {
  if (kRadix) radix = kRadix;
  const size_t step = plan.points / radix;
  const std::complex<float>* roots = plan.roots.data();
  for (size_t turn = 0; turn < step; turn += done) {
    // In the last stage, every root would be 1.
    auto turned = [&](const Complex& value, size_t k) __attribute__((always_inline)) {
      return turn ? value * roots[k * turn] : value;
    };
    for (size_t q = 0; q < done; ++q) {
      const Complex* in = from + turn + q;
      Complex* out = to + turn * radix + q;
      if constexpr (kRadix == 2) {
        out[0] = in[0] + in[step];
        out[done] = turned(in[0] - in[step], 1);
      } else if constexpr (kRadix == 4) {
        const Complex a = in[0] + in[2 * step], b = in[0] - in[2 * step];
        const Complex c = in[step] + in[3 * step], d = times_i(in[step] - in[3 * step]);
        out[0] = a + c;
        out[done] = turned(b - d, 1);
        out[2 * done] = turned(a - c, 2);
        out[3 * done] = turned(b + d, 3);
      } else {
        Complex total = in[0];
#pragma GCC unroll 2
        for (size_t k = 1; k <= radix / 2; ++k) {
          total = total + (in[k * step] + in[(radix - k) * step]);
          Complex even = in[0], odd{};
#pragma GCC unroll 2
          for (size_t r = 1; r <= radix / 2; ++r) {
            const std::complex<float> root = roots[r * k % radix * step];
            even = even + (in[r * step] + in[(radix - r) * step]) * root.real();
            odd = odd + (in[r * step] - in[(radix - r) * step]) * root.imag();
          }
          out[k * done] = turned(even + times_i(odd), k);
          out[(radix - k) * done] = turned(even - times_i(odd), radix - k);
        }
        out[0] = total;
      }
    }
  }
}

// Leaves each bin's power in the real parts of one of the two buffers, and returns that.
BL_INLINE const Complex* powers(const Spectrogram& plan, Complex* data, Complex* spare) {
  size_t done = 1;
  for (size_t radix : plan.radices) {
    if (radix == 4) stage<4>(plan, radix, done, data, spare);
    else if (radix == 2) stage<2>(plan, radix, done, data, spare);
    else if (radix == 5) stage<5>(plan, radix, done, data, spare);
    else stage<0>(plan, radix, done, data, spare);
    done *= radix;
    std::swap(data, spare);
  }
  const size_t points = plan.points;
  const bool packed = points != plan.window.size();
  for (size_t k = 0; k <= points / 2; ++k) {
    Complex low = data[k];
    if (packed) {
      const Complex& other = data[k ? points - k : 0];
      const Complex mirrored{other.re, -other.im};
      const Complex even = low + mirrored, odd = times_i(low - mirrored) * plan.half_roots[k], high = even + odd;
      spare[points - k].re = high.re * high.re + high.im * high.im;
      low = even - odd;
    }
    spare[k].re = low.re * low.re + low.im * low.im;
  }
  return spare;
}

// Our own, so that results do not depend on the C library.
BL_INLINE Floats logarithm(const Floats& value) {
  const Integers exponent = (Integers(value) - 0x3f3504f3) >> 23;  // leaves a factor between √½ and √2
  const Floats rest = Floats(Integers(value) - exponent * (1 << 23)), z = (rest - 1) / (rest + 1), s = z * z;
  const Floats series = z * (2 + s * (2.f / 3 + s * (2.f / 5 + s * (2.f / 7 + s * (2.f / 9)))));
  return series + __builtin_convertvector(exponent, Floats) * 0.693147181f;
}

BL_INLINE float mirrored(const float* signal, int64_t count, int64_t at) {
  const int64_t period = std::max<int64_t>(2 * count - 2, 1);
  at = std::abs(at) % period;
  return signal[at < count ? at : period - at];
}

// Four samples of one frame, and then those of another.
BL_INLINE Floats joined(const float* low, const float* high) {
  Quad a, b;
  std::memcpy(&a, low, sizeof a), std::memcpy(&b, high, sizeof b);
  return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
}

BL_INLINE Complex zipped(const Floats& a, const Floats& b) {
  return {__builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13),
          __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15)};
}

BL_INLINE void load(const Spectrogram& plan, const float* const (&starts)[kLanes], Complex* __restrict data) {
  const size_t size = plan.window.size();
  const float* window = plan.window.data();
  const bool packed = size != plan.points;
  size_t i = 0;
  for (; packed && i + 4 <= size; i += 4) {
    const Complex even = zipped(joined(starts[0] + i, starts[4] + i), joined(starts[2] + i, starts[6] + i));
    const Complex odd = zipped(joined(starts[1] + i, starts[5] + i), joined(starts[3] + i, starts[7] + i));
    const Complex low = zipped(even.re, odd.re), high = zipped(even.im, odd.im);
    data[i / 2] = {low.re * window[i], low.im * window[i + 1]};
    data[i / 2 + 1] = {high.re * window[i + 2], high.im * window[i + 3]};
  }
  for (; i < size; ++i) {
    Floats values{};
    for (size_t lane = 0; lane < kLanes; ++lane) values[lane] = starts[lane][i] * window[i];
    if (packed) (i % 2 ? data[i / 2].im : data[i / 2].re) = values;
    else data[i] = {values, Floats{}};
  }
}

// A comparison would be compiled lane by lane.
BL_INLINE Floats larger(const Floats& a, const Floats& b) {
  const Integers smaller = Integers(a - b) >> 31;
  return Floats((Integers(a) & ~smaller) | (Integers(b) & smaller));
}

BL_INLINE bool compute(const Spectrogram& plan, const float* signal, size_t count, float* out) {
  const size_t size = plan.window.size(), frames = count / plan.hop, mels = plan.bands.size();
  // Sound is often padded with zeros to a fixed length, and frames of nothing else need no transform.
  size_t audible = count;
  static constexpr float kZeros[256] = {};
  while (audible >= 256 && !std::memcmp(signal + audible - 256, kZeros, sizeof kZeros)) audible -= 256;
  const size_t live = audible + size >= count ? frames : std::min(frames, (audible + size / 2) / plan.hop + 1);

  std::vector<Complex> buffers(2 * (plan.points + 1));
  std::vector<float> edges(kLanes * size);
  const float silence = (logarithm(Floats{} + kFloor) * plan.factor)[0];
  Floats loudest = Floats{} + silence, zeros{};
  for (size_t first = 0; first < live; first += kLanes) {
    const float* starts[kLanes];
    for (size_t lane = 0; lane < kLanes; ++lane) {
      const int64_t at = int64_t(std::min(first + lane, live - 1) * plan.hop) - int64_t(size / 2);
      float* edge = edges.data() + lane * size;
      const bool inside = at >= 0 && size_t(at) + size <= count;
      for (size_t i = 0; !inside && i < size; ++i) edge[i] = mirrored(signal, count, at + int64_t(i));
      starts[lane] = inside ? signal + at : edge;
    }
    load(plan, starts, buffers.data());
    const Complex* power = powers(plan, buffers.data(), buffers.data() + plan.points + 1);
    for (size_t mel = 0; mel < mels; ++mel) {
      const auto& [bin, weights] = plan.bands[mel];
      Floats sum{};
      for (size_t i = 0; i < weights.size(); ++i) sum += power[bin + i].re * weights[i];
      zeros += sum * 0;
      const Floats level = logarithm(larger(sum, Floats{} + kFloor)) * plan.factor;
      loudest = larger(level, loudest);
      if (first + kLanes <= live) std::memcpy(out + mel * frames + first, &level, sizeof level);
      else std::memcpy(out + mel * frames + first, &level, 4 * (live - first));
    }
  }

  float least = silence;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    if (zeros[lane] != 0) return false;
    least = std::max(least, loudest[lane] - 8);
  }
  for (float* row = out; row < out + mels * frames; row += frames) {
    if (plan.whisper) {
      for (size_t i = 0; i < live; ++i) row[i] = ((row[i] > least ? row[i] : least) + 4) / 4;
    }
    std::fill(row + live, row + frames, plan.whisper ? (least + 4) / 4 : silence);
  }
  return true;
}

BL_AVX2 bool compute_wide(const Spectrogram& plan, const float* signal, size_t count, float* out) {
  return compute(plan, signal, count, out);
}

}  // namespace

Spectrogram::Spectrogram(const float* weights, size_t size, const float* filters, size_t mels, size_t hop, float factor,
                         bool whisper)
    : hop(hop), points(size % 2 ? size : size / 2), factor(factor), whisper(whisper), window(weights, weights + size) {
  if (points != size) {
    for (float& weight : window) weight /= 2;  // which unpacking the halves would otherwise have to do
  }
  for (const size_t bins = size / 2 + 1; bands.size() < mels; filters += bins) {
    size_t first = 0, last = bins;
    while (first < last && !filters[first]) ++first;
    while (first < last && !filters[last - 1]) --last;
    bands.push_back({first, {filters + first, filters + last}});
  }
  size_t rest = points;
  for (; rest % 4 == 0; rest /= 4) radices.push_back(4);
  for (size_t radix = 2; rest > 1; ++radix) {
    for (; rest % radix == 0; rest /= radix) radices.push_back(radix);
  }
  for (size_t k = 0; k < points; ++k) {
    roots.emplace_back(std::polar(1.0, -2 * M_PI * double(k) / double(points)));
    half_roots.emplace_back(std::polar(1.0, -M_PI * double(k) / double(points)));
  }
}

bool Spectrogram::run(const float* signal, size_t count, float* out, bool portable) const {
  return has_avx2() && !portable ? compute_wide(*this, signal, count, out) : compute(*this, signal, count, out);
}

}  // namespace bl::media
