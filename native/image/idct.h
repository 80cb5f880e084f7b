// The inverse DCT. It gives the same samples as libjpeg's default, "islow".
#pragma once

#include "common.h"

namespace bl::image {

// 64 coefficients or quantiser steps, placed so that the transform's first pass needs no shuffle.
struct alignas(32) Block {
  int16_t at[64];
};

// Where each frequency lies along an axis: 0 beside 4, 2 beside 6, 1 beside 3 and 5 beside 7.
inline constexpr int kSlot[8] = {0, 4, 2, 5, 1, 6, 3, 7};

constexpr int place_of(int row, int column) { return kSlot[row] / 2 * 16 + kSlot[column] * 2 + kSlot[row] % 2; }

// The place in a Block of each coefficient, in the file's zigzag order.
inline constexpr std::array<uint8_t, 64> kPlace = [] {
  std::array<uint8_t, 64> places{};
  int k = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int i = 0; i <= diagonal; ++i) {
      int row = diagonal % 2 ? i : diagonal - i, column = diagonal - row;
      if (row < 8 && column < 8) places[k++] = uint8_t(place_of(row, column));
    }
  }
  return places;
}();

// Turns `count` blocks into 8 rows of 8 * count samples, and clears the blocks for their next use.
void inverse_dct(Block* blocks, int count, const Block& steps, uint8_t* out, ptrdiff_t stride, bool wide);

}  // namespace bl::image
