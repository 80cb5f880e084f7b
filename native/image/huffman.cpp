#include "huffman.h"

#include <numeric>

namespace bl::image {

void Codes::build(CodeList list, bool dc) {
  if (!list) throw Damaged("it lacks a Huffman table");
  symbols_ = list + 16;
  uint32_t code = 0;
  int place = 0;
  Code* out = short_;
  for (int length = 1; length <= 16; ++length, code <<= 1) {
    int count = list[length - 1];
    offsets_[length] = place - int(code);
    code += count;
    if (code > 1u << length) throw Damaged("it has an invalid Huffman table");
    ends_[length] = code << (16 - length);
    for (; count; --count, ++place) {
      if (dc && symbols_[place] > 15) throw Damaged("it has an invalid Huffman table");
      if (length <= kLookBits) out = std::fill_n(out, kLookSize >> length, Code{uint8_t(length), symbols_[place]});
    }
  }
  std::fill(out, short_ + kLookSize, Code{0, 0});
}

Codes::Code Codes::find_long(uint32_t bits) const {
  for (int length = kLookBits + 1; length <= 16; ++length) {
    if (bits < ends_[length]) return {uint8_t(length), symbols_[int(bits >> (16 - length)) + offsets_[length]]};
  }
  throw Damaged("its pixel data holds an invalid code");
}

void Pairs::build(CodeList list) {
  const size_t size = list ? std::accumulate(list, list + 16, 16) : 0;
  if (size && size == list_size_ && std::equal(list, list + size, list_)) return;
  list_size_ = 0;
  std::copy_n(list, size, list_);
  codes.build(list ? list_ : nullptr, false);
  list_size_ = size;

  // What each index means if only its first symbol is read.
  struct Lone {
    uint8_t needs, bits, advance;  // `needs` of its bits must lie in the index
    uint16_t bias;
  } lone[kLookSize];
  for (int index = 0; index < kLookSize;) {
    auto [length, symbol] = codes[index];
    int run = symbol >> 4, size = symbol & 15, needs = length + (size > 0);
    if (!length || needs > kLookBits || length + size > kMostBits) {
      lone[index++] = {kLookBits + 1, 0, kUnknown, 0};
      continue;
    }
    bool negative = size && !(index >> (kLookBits - needs) & 1);
    int bias = (negative ? 1 - (1 << size) : 0) - (index >> (kLookBits - length) << size);
    int advance = size || run == 15 ? run + 1 : kEndOfBlock;
    Lone entry{uint8_t(needs), uint8_t(length + size), uint8_t(advance), uint16_t(bias)};
    index = int(std::fill_n(lone + index, kLookSize >> needs, entry) - lone);
  }

  for (int index = 0; index < kLookSize;) {
    const Lone first = lone[index];
    int spare = std::max(kLookBits - first.bits, 0), rest = 0;
    int count = first.advance == kUnknown ? 1 : 1 << spare;
    if (first.advance < kEndOfBlock && spare) {
      int head = index >> spare;
      auto value = int16_t(head + first.bias);
      for (; rest < count; ++rest) {
        const Lone second = lone[rest << first.bits];
        bool fits = second.needs <= spare && first.bits + second.bits <= kMostBits;
        if (fits) {
          steps[index + rest] = {uint8_t(first.bits + second.bits), uint8_t(first.advance + second.advance)};
          values[index + rest] = {first.advance, value, uint16_t(second.bias - (head << second.bits))};
        } else {
          steps[index + rest] = {first.bits, first.advance};
          values[index + rest] = {1, 0, first.bias};
        }
      }
    }
    for (; rest < count; ++rest) {
      steps[index + rest] = {first.bits, first.advance};
      values[index + rest] = {1, 0, first.bias};
    }
    index += count;
  }
}

}  // namespace bl::image
