// The project's hash. Every stored order depends on it, so it can never change.
#pragma once

#include <cstdint>

namespace bl {

// A bijection in which every input bit reaches every output bit (the SplitMix64 finaliser).
inline uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// A new key from a key and a word. It is not symmetric, and (key + 1, word) is unrelated to (key, word + 1).
inline uint64_t mix(uint64_t key, uint64_t word) {
  return scramble(scramble(key + 0x9e3779b97f4a7c15ULL) ^ (word * 0xd1342543de82ef95ULL + 0x2545f4914f6cdd1dULL));
}

// A hash as an integer in [0, n), biased by at most n / 2**64.
inline uint64_t below(uint64_t hash, uint64_t n) { return uint64_t((static_cast<unsigned __int128>(hash) * n) >> 64); }

// A hash as a number in [0, 1).
inline double unit(uint64_t hash) { return double(hash >> 11) * 0x1p-53; }

}  // namespace bl
