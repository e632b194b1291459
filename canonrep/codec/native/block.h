// Sixteen bytes at a time. Comparisons are the compiler's own vector operators; the few steps
// that those lack use SSE2, which every x86-64 has, or plain C++ (-DCANONREP_PLAIN forces that).
#pragma once

#include "base.h"

#if defined(__SSE2__) && !defined(CANONREP_PLAIN)
#define CANONREP_SSE2
#include <emmintrin.h>
#endif

namespace canonrep {

// Signed, so that one comparison finds both control characters and bytes beyond ASCII.
typedef signed char Block __attribute__((vector_size(16)));
typedef unsigned char UnsignedBlock __attribute__((vector_size(16)));

#ifdef CANONREP_SSE2

// Bit i is set where byte i of a comparison is true.
template <class Comparison>
INLINE unsigned mask_of(Comparison found) {
  return _mm_movemask_epi8((__m128i)found);
}

// Moves the bytes down by `count`, which is below 16, and fills the top with zeros.
INLINE Block drop_front(Block block, int count) {
  __m128i both = (__m128i)block, high = _mm_srli_si128(both, 8);
  int bits = 8 * count;  // A shift by a count outside 0..63 gives zero.
  return (Block)(_mm_srl_epi64(both, _mm_cvtsi32_si128(bits)) |
                 _mm_sll_epi64(high, _mm_cvtsi32_si128(64 - bits)) |
                 _mm_srl_epi64(high, _mm_cvtsi32_si128(bits - 64)));
}

// Sixteen characters as bytes. One beyond ASCII becomes 0, or a byte beyond ASCII.
template <class Char>
INLINE Block narrow(const Char* text) {
  auto part = [text](int index) { return load<__m128i>(text + index * (16 / sizeof(Char))); };
  if constexpr (sizeof(Char) == 1) {
    return (Block)part(0);
  } else if constexpr (sizeof(Char) == 2) {
    return (Block)_mm_packus_epi16(part(0), part(1));
  } else {
    return (Block)_mm_packus_epi16(_mm_packs_epi32(part(0), part(1)),
                                   _mm_packs_epi32(part(2), part(3)));
  }
}

#else

template <class Comparison>
INLINE unsigned mask_of(Comparison found) {
  auto gather = [](uint64_t half) {
    return (half & 0x8080808080808080) * 0x0002040810204081 >> 56;
  };
  uint128_t all = load<uint128_t>(&found);
  return unsigned(gather(uint64_t(all)) | gather(uint64_t(all >> 64)) << 8);
}

INLINE Block drop_front(Block block, int count) {
  uint128_t rest = load<uint128_t>(&block) >> 8 * count;
  return load<Block>(&rest);
}

template <class Char>
INLINE Block narrow(const Char* text) {
  uint8_t bytes[16];
  for (int index = 0; index < 16; ++index) bytes[index] = uint8_t(std::min<Char>(text[index], 255));
  return load<Block>(bytes);
}

#endif

// The `count` characters, 1 to 16, that stand before `end`. Reads all 16 that stand before it, so
// nothing past the text is touched; for a short compact str those are its own header.
template <class Char>
INLINE Block last_block(const Char* end, Py_ssize_t count) {
  return drop_front(narrow(end - 16), int(16 - count));
}

// Where a string cannot hold the byte as itself in the python profile.
INLINE unsigned special_mask(Block block) {
  Block next = (Block)((UnsignedBlock)block + 1);  // Takes 0x7f to the negative side.
  return mask_of((next <= ' ') | (block == '"') | (block == '\\'));
}

constexpr bool is_special(uint32_t point) {
  return point < ' ' || point > '~' || point == '"' || point == '\\';
}

INLINE unsigned digit_mask(Block block) {
  return mask_of((Block)((UnsignedBlock)block + (0x80 - '0')) < -128 + 10);
}

}  // namespace canonrep
