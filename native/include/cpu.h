// The build is for the baseline CPU. A function marked BL_AVX2 may be called only where has_avx2(), and so on.
#pragma once

#define BL_INLINE inline __attribute__((always_inline))

#if defined(__x86_64__)
#define BL_AVX2 __attribute__((target("avx2")))
#define BL_AVX512 __attribute__((target("avx512f")))
#else
#define BL_AVX2
#define BL_AVX512
#endif

namespace bl {

inline bool has_avx2() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

inline bool has_avx512() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

}  // namespace bl
