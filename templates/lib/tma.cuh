{% include "lib/mbarrier.cuh" %}
{% include "lib/swizzle.cuh" %}
// Copies by the tensor memory accelerator (sm_90). One thread issues each.
//
// Coordinates are those of the box's first element, outermost axis first, as in NumPy. The last one must fall on a
// multiple of 16 bytes. Out of bounds, a load writes zeros and a store writes nothing, except that it
// rounds the end of a row up to 16 bytes. A store's coordinates must not be negative. A load counts the whole box's
// bytes on its barrier. The shared address is aligned to 128 bytes, and to 8 rows if the map has a swizzle.
//
// To store: write shared memory, fence_proxy_async(), a barrier; then in one thread tma_store(), tma_store_commit()
// and, before the buffer is written again or the block ends, tma_store_wait_read<0>().
{% for rank in range(1, 6) %}
{% set coordinates %}{% for i in range(rank) %}, int c{{ i }}{% endfor %}{% endset %}
{% set operands %}{% for i in range(rank) | reverse %}, "r"(c{{ i }}){% endfor %}{% endset %}

__forceinline__ void tma_load(void* shared, const TensorMap& map, Mbarrier& barrier{{ coordinates }}) {
  asm volatile("cp.async.bulk.tensor.{{ rank }}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
               "[%0], [%1, { %{{ range(3, 3 + rank) | join(", %") }} }], [%2];"
               :: "r"(shared_address(shared)), "l"(&map), "r"(shared_address(&barrier)){{ operands }} : "memory");
}

__forceinline__ void tma_store(const TensorMap& map, const void* shared{{ coordinates }}) {
  asm volatile("cp.async.bulk.tensor.{{ rank }}d.global.shared::cta.tile.bulk_group "
               "[%0, { %{{ range(2, 2 + rank) | join(", %") }} }], [%1];"
               :: "l"(&map), "r"(shared_address(shared)){{ operands }} : "memory");
}
{% if rank > 1 %}
{% set outer %}{% for i in range(rank - 1) %}c{{ i }}, {% endfor %}{% endset %}

template <typename Element, int ROWS, int COLUMNS, int SWIZZLE>
__forceinline__ void tma_load(SwizzledTile<Element, ROWS, COLUMNS, SWIZZLE>& tile, const TensorMap& map,
                              Mbarrier& barrier{{ coordinates }}) {
#pragma unroll
  for (int i = 0; i < tile.PANELS; ++i)
    tma_load(tile.panels[i], map, barrier, {{ outer }}c{{ rank - 1 }} + i * tile.PANEL_COLUMNS);
}

template <typename Element, int ROWS, int COLUMNS, int SWIZZLE>
__forceinline__ void tma_store(const TensorMap& map,
                               const SwizzledTile<Element, ROWS, COLUMNS, SWIZZLE>& tile{{ coordinates }}) {
#pragma unroll
  for (int i = 0; i < tile.PANELS; ++i)
    tma_store(map, tile.panels[i], {{ outer }}c{{ rank - 1 }} + i * tile.PANEL_COLUMNS);
}
{% endif %}
{% endfor %}

// Contiguous copies, with no map. Both addresses and `bytes` are multiples of 16.
__forceinline__ void bulk_load(void* shared, const void* global, uint32_t bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

__forceinline__ void bulk_store(void* global, const void* shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :: "l"(global), "r"(shared_address(shared)), "r"(bytes) : "memory");
}

// Closes this thread's tensor and bulk stores so far into a group.
__forceinline__ void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all of this thread's groups but the latest PENDING have read their shared memory.
template <int PENDING>
__forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

// Waits until they have also written global memory. Needed only to read the result in the same kernel.
template <int PENDING>
__forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Starts to fetch the map itself, which takes latency off the first copy.
__forceinline__ void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}
