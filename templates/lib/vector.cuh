// COUNT floats of any width, kept packed in 32-bit words and moved in as few accesses as possible.
// The address must be a multiple of the vector's size, or of 16 bytes if that is smaller.
template <class Element, int COUNT> struct Vector {
  static constexpr int BYTES = COUNT * sizeof(Element), PER_WORD = 4 / sizeof(Element);
  static_assert(sizeof(Element) <= 4 && (BYTES & (BYTES - 1)) == 0, "a Vector holds a power of two of f32 or narrower");
  uint32_t words[(BYTES + 3) / 4];

  static __forceinline__ Vector zeros() { return Vector{}; }

  static __forceinline__ Vector load(const Element* source) {
    Vector v;
    if constexpr (BYTES >= 16) {
#pragma unroll
      for (int i = 0; i < BYTES / 16; ++i) {
        const uint4 part = reinterpret_cast<const uint4*>(source)[i];
        v.words[4 * i] = part.x, v.words[4 * i + 1] = part.y, v.words[4 * i + 2] = part.z, v.words[4 * i + 3] = part.w;
      }
    } else if constexpr (BYTES == 8) {
      const uint2 part = *reinterpret_cast<const uint2*>(source);
      v.words[0] = part.x, v.words[1] = part.y;
    } else if constexpr (BYTES == 4) v.words[0] = *reinterpret_cast<const uint32_t*>(source);
    else if constexpr (BYTES == 2) v.words[0] = *reinterpret_cast<const uint16_t*>(source);
    else v.words[0] = *reinterpret_cast<const uint8_t*>(source);
    return v;
  }

  __forceinline__ void store(Element* target) const {
    if constexpr (BYTES >= 16) {
#pragma unroll
      for (int i = 0; i < BYTES / 16; ++i) {
        const uint4 part = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
        // The compiler sometimes splits a plain store to global memory into four, which halves its speed.
        if (__isGlobal(target)) __stwb(reinterpret_cast<uint4*>(target) + i, part);
        else reinterpret_cast<uint4*>(target)[i] = part;
      }
    } else if constexpr (BYTES == 8) *reinterpret_cast<uint2*>(target) = make_uint2(words[0], words[1]);
    else if constexpr (BYTES == 4) *reinterpret_cast<uint32_t*>(target) = words[0];
    else if constexpr (BYTES == 2) *reinterpret_cast<uint16_t*>(target) = words[0];
    else *reinterpret_cast<uint8_t*>(target) = words[0];
  }

  // The first `count` elements one by one, from any address; the rest are zero.
  static __forceinline__ Vector load_first(const Element* source, int count) {
    Vector v{};
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (i < count) v.words[i / PER_WORD] |= Vector<Element, 1>::load(source + i).words[0] << i % PER_WORD * (32 / PER_WORD);
    return v;
  }

  __forceinline__ void store_first(Element* target, int count) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (i < count) Vector<Element, 1>{words[i / PER_WORD] >> i % PER_WORD * (32 / PER_WORD)}.store(target + i);
  }

  // As load_first and store_first, but as quick as load and store where the vector is whole and happens to be aligned.
  static __forceinline__ Vector load_unaligned(const Element* source, int count = COUNT) {
    return count == COUNT && is_aligned(source) ? load(source) : load_first(source, count);
  }

  __forceinline__ void store_unaligned(Element* target, int count = COUNT) const {
    if (count == COUNT && is_aligned(target)) store(target);
    else store_first(target, count);
  }

  static __forceinline__ bool is_aligned(const Element* address) {
    return reinterpret_cast<uintptr_t>(address) % (BYTES < 16 ? BYTES : 16) == 0;
  }

  // Element i as a float. Keep i constant, or the vector goes to local memory.
  __forceinline__ float operator[](int i) const {
    if constexpr (PER_WORD == 1) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack2<Element>(words[i / PER_WORD] >> i % PER_WORD / 2 * 16);
      return i % 2 ? pair.y : pair.x;
    }
  }

  static __forceinline__ Vector round(const float (&x)[COUNT]) {
    Vector v{};
#pragma unroll
    for (int i = 0; i < COUNT; i += PER_WORD == 1 ? 1 : 2) {
      if constexpr (PER_WORD == 1) v.words[i] = __float_as_uint(x[i]);
      else v.words[i / PER_WORD] |= pack2<Element>(x[i], COUNT > 1 ? x[(i + 1) % COUNT] : 0.0f) << i % PER_WORD / 2 * 16;
    }
    return v;
  }
};

// The larger of each half of two packed pairs of f16 or bf16, ignoring NaN.
template <class Narrow> __forceinline__ uint32_t max2(uint32_t a, uint32_t b) {
{% if ARCH >= 80 %}
  if constexpr (is_same<Narrow, f16>) asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
{% else %}
  const float2 x = unpack2<Narrow>(a), y = unpack2<Narrow>(b);
  return pack2<Narrow>(fmaxf(x.x, y.x), fmaxf(x.y, y.y));
{% endif %}
}

// a * b and a * b + c on packed pairs of f16 or bf16, each rounded once. In bf16, mul2 needs sm_90 and fma2 sm_80.
template <class Narrow> __forceinline__ uint32_t mul2(uint32_t a, uint32_t b) {
  if constexpr (is_same<Narrow, f16>) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <class Narrow> __forceinline__ uint32_t fma2(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (is_same<Narrow, f16>) asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  else asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
