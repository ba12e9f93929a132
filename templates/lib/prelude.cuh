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

{% include "lib/constants.cuh" %}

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
