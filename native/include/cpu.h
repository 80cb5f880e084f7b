// The build is for the baseline CPU. A function marked BL_AVX2 may be called only where has_avx2().
#pragma once

#define BL_INLINE inline __attribute__((always_inline))

#if defined(__x86_64__)
#define BL_AVX2 __attribute__((target("avx2")))
#else
#define BL_AVX2
#endif

namespace bl {

inline bool has_avx2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

}  // namespace bl
