// The 16- and 8-bit floats. Each converts to and from float, rounding to nearest even; the 8-bit ones saturate.
template <class Format, class Bits> struct NarrowFloat {
  Bits bits;
  NarrowFloat() = default;
  __forceinline__ NarrowFloat(float x) : bits(Format::encode(x)) {}
  __forceinline__ operator float() const { return Format::decode(bits); }
  __forceinline__ NarrowFloat& operator+=(float x) { return *this = float(*this) + x; }
  __forceinline__ NarrowFloat& operator-=(float x) { return *this = float(*this) - x; }
  __forceinline__ NarrowFloat& operator*=(float x) { return *this = float(*this) * x; }
  __forceinline__ NarrowFloat& operator/=(float x) { return *this = float(*this) / x; }
  static __forceinline__ NarrowFloat from_bits(Bits bits) { NarrowFloat x; x.bits = bits; return x; }
};

struct F16Format {
  static __forceinline__ uint16_t encode(float x) { uint16_t h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
  static __forceinline__ float decode(uint16_t h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
};

struct BF16Format {
  static __forceinline__ uint16_t encode(float x) {
{% if ARCH >= 80 %}
    uint16_t h;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
{% else %}
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
{% endif %}
  }
  static __forceinline__ float decode(uint16_t h) { return __uint_as_float(uint32_t(h) << 16); }
};

template <int MANTISSA> struct FP8Format {
  // Two codes, the first in the low byte.
  static __forceinline__ uint16_t encode2(float low, float high) {
{% if ARCH >= 89 %}
    uint16_t codes;
    if constexpr (MANTISSA == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
{% else %}
    return encode(low) | encode(high) << 8;
{% endif %}
  }
  static __forceinline__ uint8_t encode(float x) {
{% if ARCH >= 89 %}
    return uint8_t(encode2(x, 0.0f));
{% else %}
    // Adding a power of two whose last bit is worth one step of the format makes the adder do the rounding.
    constexpr uint32_t SMALLEST_EXPONENT = MANTISSA == 3 ? 127 - 6 : 127 - 14;
    const float magnitude = fminf(fabsf(x), MANTISSA == 3 ? 448.0f : 57344.0f);
    const uint32_t exponent = max(__float_as_uint(magnitude) >> 23, SMALLEST_EXPONENT);
    const uint32_t steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float((exponent + 23 - MANTISSA) << 23))) & 0xff;
    return x != x ? 0x7f : (((exponent - SMALLEST_EXPONENT) << MANTISSA) + steps) | (__float_as_uint(x) >> 24 & 0x80);
{% endif %}
  }
  static __forceinline__ float2 decode2(uint16_t codes) {
{% if ARCH >= 89 %}
    uint32_t halves;
    if constexpr (MANTISSA == 3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    else halves = __byte_perm(codes, 0, 0x1404);
    return make_float2(F16Format::decode(halves), F16Format::decode(halves >> 16));
{% else %}
    return make_float2(decode(codes), decode(codes >> 8));
{% endif %}
  }
  static __forceinline__ float decode(uint8_t code) {
{% if ARCH >= 89 %}
    return decode2(code).x;
{% else %}
    if constexpr (MANTISSA == 2) return F16Format::decode(code << 8);
    else return (code & 0x7f) == 0x7f ? NAN : 256.0f * F16Format::decode((code & 0x80) << 8 | (code & 0x7f) << 7);
{% endif %}
  }
};

using f16 = NarrowFloat<F16Format, uint16_t>;
using bf16 = NarrowFloat<BF16Format, uint16_t>;
using e4m3 = NarrowFloat<FP8Format<3>, uint8_t>;
using e5m2 = NarrowFloat<FP8Format<2>, uint8_t>;

// Two narrow floats in one word, the first in the low bits.
template <class Narrow> __forceinline__ uint32_t pack2(float low, float high) {
  if constexpr (sizeof(Narrow) == 1) {
    return FP8Format<is_same<Narrow, e4m3> ? 3 : 2>::encode2(low, high);
  } else {
{% if ARCH >= 80 %}
    uint32_t word;
    if constexpr (is_same<Narrow, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
{% else %}
    return Narrow(low).bits | uint32_t(Narrow(high).bits) << 16;
{% endif %}
  }
}

template <class Narrow> __forceinline__ float2 unpack2(uint32_t word) {
  if constexpr (sizeof(Narrow) == 1) return FP8Format<is_same<Narrow, e4m3> ? 3 : 2>::decode2(word);
  else if constexpr (is_same<Narrow, bf16>) return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u));
  else return make_float2(F16Format::decode(word), F16Format::decode(word >> 16));
}
