// What bare NVRTC lacks and CUDA programmers expect. Every kernel starts with this.
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using intptr_t = int64_t;
using uintptr_t = uint64_t;
using f32 = float;
using f64 = double;

#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LLONG_MAX 9223372036854775807ll
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ull
#define INT8_MAX 127
#define INT8_MIN (-128)
#define UINT8_MAX 255
#define INT16_MAX 32767
#define INT16_MIN (-32768)
#define UINT16_MAX 65535
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define UINT64_MAX ULLONG_MAX
#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

{% include "lib/formats.cuh" %}

// The types of generated parameters.
template <class Element, int COUNT> struct Tuple {
  Element items[COUNT];
  __forceinline__ Element operator[](int i) const { return items[i]; }
};

// One launch's share of a TensorList. A stacked array has one pointer and the bytes between its items.
template <class Element, int CAPACITY> struct ArrayList {
  int64_t first, stride;
  const char* items[CAPACITY];
  __forceinline__ const Element* operator[](int64_t i) const {
    const char* item = items[stride ? 0 : i] + i * stride;
    __builtin_assume(__isGlobal(item));
    return reinterpret_cast<const Element*>(item);
  }
};

struct Seed { uint64_t key, fresh; };
struct alignas(64) TensorMap { uint64_t opaque[16]; };

template <class Element = char> __forceinline__ Element* dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_shared_bytes[];
  return reinterpret_cast<Element*>(dynamic_shared_bytes);
}

__forceinline__ uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }
