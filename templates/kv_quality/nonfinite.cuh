// Searches elements `first`, `first + stride` and so on. Only a thread that finds something touches the result.
__forceinline__ void note_nonfinite(const F* x, int64_t count, int64_t first, int64_t stride, uint32_t* found) {
  uint32_t kinds = 0;
#pragma unroll 8
  for (int64_t i = first; i < count; i += stride) {
    const float element = x[i];
    kinds |= element != element ? 1 : fabsf(element) == INFINITY ? 2 : 0;
  }
  if (kinds) atomicOr(found, kinds);
}
