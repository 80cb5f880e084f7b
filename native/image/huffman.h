// Lookup tables for Huffman codes.
#pragma once

#include "bits.h"
#include "markers.h"

namespace bl::image {

constexpr int kLookBits = 11;
constexpr int kLookSize = 1 << kLookBits;

// One symbol a lookup.
class Codes {
 public:
  struct Code {
    uint8_t length, symbol;  // a length of 0: longer than kLookBits, or not a code
  };

  void build(CodeList list, bool dc);
  Code operator[](size_t index) const { return short_[index]; }

  // Needs 16 bits ready.
  BL_INLINE int read(Bits& bits) const {
    Code code = short_[bits.peek(kLookBits)];
    if (__builtin_expect(!code.length, 0)) code = find_long(uint32_t(bits.peek(16)));
    bits.drop(code.length);
    return code.symbol;
  }

 private:
  Code find_long(uint32_t bits) const;

  Code short_[kLookSize];
  uint32_t ends_[17];  // by length: one past the last code, as 16 bits
  int offsets_[17];    // by length: what turns a code into its place in symbols_
  const uint8_t* symbols_;
};

// Up to two AC coefficients of a sequential scan a lookup. Each lookup waits for the one before, so their number sets
// the decoder's speed. The last coefficient's code and sign lie in the index; the rest of its bits may lie beyond.
struct Pairs {
  static constexpr int kMostBits = kLookBits + 9;  // that one step uses
  static constexpr int kEndOfBlock = 128;          // added to `advance`
  static constexpr int kUnknown = 255;             // an `advance` that sends the reader to `codes`

  // All that is needed to pass over a block; apart from Values, so that it stays in the first-level cache.
  struct Step {
    uint8_t bits, advance;
  };
  struct alignas(8) Values {
    int16_t first_advance, first;  // a lone symbol has a first of 0, where it does no harm
    uint16_t last_bias;            // the last value is this plus all the step's bits, modulo 2**16
  };

  // Costs nothing if the list is like the last one, as it is throughout the files that one program wrote.
  void build(CodeList list);

  Step steps[kLookSize];
  Values values[kLookSize];
  Codes codes;

 private:
  uint8_t list_[16 + 256];
  size_t list_size_ = 0;
};

}  // namespace bl::image
