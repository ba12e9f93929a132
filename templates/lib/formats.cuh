// The narrow floats. Each converts to and from float, rounding to nearest even; those of 8 bits and fewer saturate.
// Each also takes the bits of NVIDIA's type of the same format, and gives them back by `nvidia()`.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8_e8m0;
struct __nv_fp4x2_e2m1;

namespace opspec {
template <class A, class B> struct IfSame {};
template <class A> struct IfSame<A, A> { using Type = A; };
template <int MANTISSA> struct NvidiasFP8 { using Type = __nv_fp8_e4m3; };
template <> struct NvidiasFP8<2> { using Type = __nv_fp8_e5m2; };
}

template <class Format, class Bits> struct NarrowFloat {
  Bits bits;
  NarrowFloat() = default;
  __forceinline__ NarrowFloat(float x) : bits(Format::encode(x)) {}
  __forceinline__ operator float() const { return Format::decode(bits); }
  // Templates, so that no number is converted to NVIDIA's type on the way, and so that its header can come later.
  template <class Theirs, class = typename opspec::IfSame<Theirs, typename Format::Nvidias>::Type>
  __forceinline__ NarrowFloat(const Theirs& x) { memcpy(&bits, &x, sizeof bits); }
  template <class Theirs = typename Format::Nvidias> __forceinline__ Theirs nvidia() const {
    Theirs x;
    memcpy(&x, &bits, sizeof bits);
    return x;
  }
  __forceinline__ NarrowFloat& operator+=(float x) { return *this = float(*this) + x; }
  __forceinline__ NarrowFloat& operator-=(float x) { return *this = float(*this) - x; }
  __forceinline__ NarrowFloat& operator*=(float x) { return *this = float(*this) * x; }
  __forceinline__ NarrowFloat& operator/=(float x) { return *this = float(*this) / x; }
  static __forceinline__ NarrowFloat from_bits(Bits bits) { NarrowFloat x; x.bits = bits; return x; }
};

struct F16Format {
  using Nvidias = __half;
  static __forceinline__ uint16_t encode(float x) { uint16_t h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
  static __forceinline__ float decode(uint16_t h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
};

struct BF16Format {
  using Nvidias = __nv_bfloat16;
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
  using Nvidias = typename opspec::NvidiasFP8<MANTISSA>::Type;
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

// The scale of a microscaling block: code c is 2^(c - 127), and 255 is NaN. It has no zero, sign or infinity.
struct E8M0Format {
  using Nvidias = __nv_fp8_e8m0;
  // To the nearest power of two, upwards from 1.5 times one. It saturates, so 0 and what is below give 2^-127.
  static __forceinline__ uint8_t encode(float x) {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 255 : int32_t(bits) < 0x600000 ? 0 : min((bits + 0x400000) >> 23, 254u);
  }
  static __forceinline__ float decode(uint8_t code) {
    return __uint_as_float(code == 0 ? 0x400000 : code == 255 ? 0x7fc00000 : uint32_t(code) << 23);
  }
};

using e8m0 = NarrowFloat<E8M0Format, uint8_t>;
using f16 = NarrowFloat<F16Format, uint16_t>;
using bf16 = NarrowFloat<BF16Format, uint16_t>;
using e4m3 = NarrowFloat<FP8Format<3>, uint8_t>;
using e5m2 = NarrowFloat<FP8Format<2>, uint8_t>;

// Two 4-bit floats in a byte, the first in the low bits. Each is 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with a sign.
// There is no NaN: it becomes 6, as in hardware. Blackwell converts with one instruction.
struct e2m1x2 {
  uint8_t bits;
  e2m1x2() = default;
  __forceinline__ e2m1x2(float low, float high) {
{% if ARCH >= 100 %}
    uint16_t codes;
    asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u16.u8 %0, pair; }" : "=h"(codes) : "f"(high), "f"(low));
    bits = codes;
{% else %}
    bits = encode(low) | encode(high) << 4;
{% endif %}
  }
  __forceinline__ e2m1x2(float2 pair) : e2m1x2(pair.x, pair.y) {}
  __forceinline__ operator float2() const {
{% if ARCH >= 100 %}
    uint32_t halves;
    asm("{ .reg .b8 pair; cvt.u8.u16 pair, %1; cvt.rn.f16x2.e2m1x2 %0, pair; }" : "=r"(halves) : "h"(uint16_t(bits)));
    return make_float2(F16Format::decode(halves), F16Format::decode(halves >> 16));
{% else %}
    return make_float2(decode(bits), decode(bits >> 4));
{% endif %}
  }
  template <class Theirs, class = typename opspec::IfSame<Theirs, __nv_fp4x2_e2m1>::Type>
  __forceinline__ e2m1x2(const Theirs& x) : bits(x.__x) {}
  template <class Theirs = __nv_fp4x2_e2m1> __forceinline__ Theirs nvidia() const { Theirs x; x.__x = bits; return x; }
  static __forceinline__ e2m1x2 from_bits(uint8_t bits) { e2m1x2 x; x.bits = bits; return x; }

 private:
  // Count the midpoints that it has passed. On one, the even code wins.
  static __forceinline__ uint32_t encode(float x) {
    const float m = fabsf(x);
    const uint32_t code = (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5.0f);
    return x != x ? 7 : code | (__float_as_uint(x) >> 28 & 8);
  }
  // Its three low bits, as the two low bits of an f16's exponent and the first of its mantissa, are 2^-14 of its value.
  static __forceinline__ float decode(uint32_t code) { return 16384.0f * F16Format::decode((code & 8) << 12 | (code & 7) << 9); }
};

// Two narrow floats in one word, the first in the low bits.
template <class Narrow> __forceinline__ uint32_t pack2(float low, float high) {
  if constexpr (is_same<Narrow, e8m0>) {
    return Narrow(low).bits | uint32_t(Narrow(high).bits) << 8;
  } else if constexpr (is_same<Narrow, e2m1x2>) {
    return Narrow(low, high).bits;
  } else if constexpr (sizeof(Narrow) == 1) {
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
  if constexpr (is_same<Narrow, e8m0>) return make_float2(Narrow::from_bits(word), Narrow::from_bits(word >> 8));
  else if constexpr (is_same<Narrow, e2m1x2>) return Narrow::from_bits(word);
  else if constexpr (sizeof(Narrow) == 1) return FP8Format<is_same<Narrow, e4m3> ? 3 : 2>::decode2(word);
  else if constexpr (is_same<Narrow, bf16>) return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u));
  else return make_float2(F16Format::decode(word), F16Format::decode(word >> 16));
}
