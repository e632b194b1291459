// Does the job of expanding.h on processors without AVX-512: writes ASCII text and its short
// escapes with no branch for each, by byte shuffles that make room for the backslashes.
#pragma once

#include "block.h"

#if defined(CANONREP_SSE2) && defined(__linux__)
#define CANONREP_SSSE3
#include <immintrin.h>

#define WITH_SSSE3 __attribute__((target("ssse3,popcnt")))

namespace canonrep {

inline const bool kCanSpread =
    (__builtin_cpu_init(), __builtin_cpu_supports("ssse3") && __builtin_cpu_supports("popcnt"));

// For each set of escaped positions among 8 characters, which byte goes where. Index 8 stands for
// a backslash.
struct alignas(64) Spreads {
  char order[256][16] = {};

  constexpr Spreads() {
    for (int escaped = 0; escaped < 256; ++escaped) {
      for (int from = 0, to = 0; from < 8; ++from) {
        if (escaped >> from & 1) order[escaped][to++] = 8;
        order[escaped][to++] = char(from);
      }
    }
  }
};
inline constexpr Spreads kSpreads;

WITH_SSSE3 INLINE char* spread_eight(char* out, __m128i source, uint8_t escaped) {
  store(out, _mm_shuffle_epi8(source, load<__m128i>(kSpreads.order[escaped])));
  return out + 8 + __builtin_popcount(escaped);
}

// Stops at `end`, or at a character that needs `\u`. Reads the 16 characters before `end`, and may
// scribble on 32 bytes after its output.
template <class Char>
WITH_SSSE3 std::pair<char*, const Char*> spread(const char (&letters)[128], char* out,
                                                const Char* text, const Char* end) {
  const __m128i controls = load<__m128i>(letters), backslashes = _mm_set1_epi8('\\');
  for (;; text += 16) {
    Py_ssize_t left = end - text;
    Block block = LIKELY(left > 16) ? narrow(text) : last_block(end, left);
    // The sum's top bit is set from 16 up, and a shuffle gives zero for such an index.
    Block letter =
        (Block)_mm_shuffle_epi8(controls, _mm_adds_epu8((__m128i)block, _mm_set1_epi8(0x70)));
    unsigned escaped = mask_of((letter > 0) | (block == '"') | (block == '\\'));
    unsigned stops = special_mask(block) & ~escaped;
    __m128i shown = (__m128i)((block & (letter == 0)) | letter);
    char* middle = spread_eight(out, _mm_unpacklo_epi64(shown, backslashes), uint8_t(escaped));
    char* after = spread_eight(middle, _mm_unpackhi_epi64(shown, backslashes), escaped >> 8);
    if (UNLIKELY(stops || left <= 16)) {
      int count = __builtin_ctz(stops | 1 << 16);
      return {out + count + __builtin_popcount(escaped & ((1 << count) - 1)), text + count};
    }
    out = after;
  }
}

}  // namespace canonrep

#endif
