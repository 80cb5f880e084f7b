// The hot loops of sound and video that the decoding libraries leave to us.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace bl::media {

// Log-mel spectrograms. Frame t is centred on sample t * hop, and the signal is mirrored at its ends.
class Spectrogram {
 public:
  // `filters` is mels x (size / 2 + 1). The result is `factor` times the natural logarithm.
  Spectrogram(const float* window, size_t size, const float* filters, size_t mels, size_t hop, float factor,
              bool whisper);

  // Writes mels x (count / hop) values. False if the signal, or its power, is not finite.
  bool run(const float* signal, size_t count, float* out, bool portable) const;

  struct Band {
    size_t first;
    std::vector<float> weights;
  };

  const size_t hop, points;  // an even window is transformed as half as many complex points
  const float factor;
  const bool whisper;
  std::vector<float> window;
  std::vector<Band> bands;
  std::vector<size_t> radices;
  std::vector<std::complex<float>> roots, half_roots;  // of unity, of the order of `points` and of twice that
};

// FLAC's frame checksum. It is 0 over any run of whole frames.
uint16_t crc16(const uint8_t* data, size_t size);

// Where each whole frame ends, for as long as frames like the first follow one another. `sizes` gives a frame's bytes
// for each value of its third byte, or 0.
std::vector<int64_t> mp3_frame_ends(const uint8_t* data, size_t size, uint8_t second_byte, const uint16_t* sizes);

struct Plane {
  const uint8_t* data;
  size_t stride;
};

// In units of 2^-13, but for `black`, which is a level.
struct Colours {
  int16_t black, luma, red_v, green_u, green_v, blue_u;
};

// Converts 4:2:0 pixels to RGB. The planes begin at an even row and column, and `width` is even.
void yuv_to_rgb(Plane y, Plane u, Plane v, Colours colours, size_t height, size_t width, uint8_t* out, size_t stride);

}  // namespace bl::media
