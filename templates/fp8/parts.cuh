{% include "lib/reduce.cuh" %}
{% include "lib/vector.cuh" %}

constexpr int BLOCK = 128;  // the side of a block, and the length of a group

__forceinline__ uint32_t block_count(int64_t size) { return uint32_t((size + BLOCK - 1) / BLOCK); }

// How much of block `index` lies inside an axis of this size.
__forceinline__ int block_extent(uint32_t index, int64_t size) { return int(min(size - int64_t(index) * BLOCK, int64_t(BLOCK))); }

// `count` is how many elements remain in the row. When ALIGNED it is never between 0 and COUNT.
template <class Element, int COUNT> __forceinline__ Vector<Element, COUNT> load_part(const Element* source, int count) {
  using Part = Vector<Element, COUNT>;
  if constexpr (ALIGNED) return count > 0 ? Part::load(source) : Part::zeros();
  else return Part::load_first(source, count);
}

template <class Element, int COUNT> __forceinline__ void store_part(Element* target, Vector<Element, COUNT> part, int count) {
  if constexpr (!ALIGNED) part.store_first(target, count);
  else if (count > 0) part.store(target);
}
