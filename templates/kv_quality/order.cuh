// Integers that compare as the floats do, with both zeros equal. NaN takes a place too, so a search always ends.
__forceinline__ uint32_t ordered(float x) {
  const uint32_t bits = x == 0.0f ? 0 : __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__forceinline__ float from_ordered(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// No two places in a row have the same merit: of equal values, the lower index has more.
__forceinline__ uint64_t merit(uint32_t key, uint32_t index) { return uint64_t(key) << 32 | ~index; }
