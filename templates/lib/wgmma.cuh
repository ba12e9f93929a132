{% include "lib/swizzle.cuh" %}
// Asynchronous tensor-core matmuls by a warpgroup (sm_90a): four warps, from a warp index divisible by 4, which make
// each call together. wgmma() itself comes from wgmma.cuh.j2, for the widths that a template asks for.
//
//   float d[WIDTH / 2];                                        // D, 64 x WIDTH
//   wgmma_fence(d);
//   for (int k = 0; k < 64; k += 16) wgmma(d, k_major(a, 0, k), k_major(b, 0, k), k > 0);
//   wgmma_commit();
//   wgmma_wait<0>(d);                                          // only now may d be read, or a and b overwritten
//
// Warp w of the four holds rows 16w to 16w + 15. With g = lane / 4 and t = lane % 4, d[4j .. 4j + 3] are
// D[g][8j + 2t], D[g][8j + 2t + 1], D[g + 8][8j + 2t] and D[g + 8][8j + 2t + 1] of those rows. A in registers is laid
// out as for mma_m16n8k16, so a[i] = pack2<Element>(d[8k + 2i], d[8k + 2i + 1]) feeds columns 16k onward to a next matmul.

// Describes 16 steps of k of an operand in shared memory. TRANSPOSED means that m or n, not k, is contiguous.
template <typename Element, bool TRANSPOSED>
struct MatrixDescriptor {
  static_assert(is_same<Element, f16> || is_same<Element, bf16>, "wgmma multiplies f16 or bf16");
  uint64_t bits;
};

template <typename Element> struct WgmmaTypes { static constexpr char TEXT[] = ".f16.f16"; };
template <> struct WgmmaTypes<bf16> { static constexpr char TEXT[] = ".bf16.bf16"; };

// The bits of a descriptor, for an operand `offset` bytes (before swizzling) into an array aligned to 8 * SWIZZLE.
template <int SWIZZLE>
__forceinline__ uint64_t descriptor_bits(const void* array, uint32_t offset, uint32_t leading_bytes, uint32_t stride_bytes) {
  constexpr uint32_t MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : SWIZZLE == 32 ? 3 : 0;
  const uint32_t low = (shared_address(array) & 0x3ffff) / 16 + offset / 16 + (leading_bytes / 16 << 16);
  return uint64_t(MODE << 30 | stride_bytes / 16) << 32 | low;
}

// An operand stored as [m][k] or [n][k], from `row` (a multiple of 8) and `k` (a multiple of 16).
template <typename Element, int ROWS, int COLUMNS, int SWIZZLE>
__forceinline__ MatrixDescriptor<Element, false> k_major(const SwizzledTile<Element, ROWS, COLUMNS, SWIZZLE>& tile,
                                                         uint32_t row, uint32_t k) {
  return {descriptor_bits<SWIZZLE>(&tile, tile.offset(row, k), SWIZZLE == 16 ? tile.PANEL_BYTES : 16, 8 * SWIZZLE)};
}

// An operand stored as [k][m] or [k][n], from `k` (a multiple of 8) and `column` (the start of a panel, unless the
// operand ends within that panel).
template <typename Element, int ROWS, int COLUMNS, int SWIZZLE>
__forceinline__ MatrixDescriptor<Element, true> mn_major(const SwizzledTile<Element, ROWS, COLUMNS, SWIZZLE>& tile,
                                                         uint32_t k, uint32_t column) {
  constexpr uint32_t ACROSS = ROWS * SWIZZLE, DOWN = 8 * SWIZZLE;
  return {descriptor_bits<SWIZZLE>(&tile, tile.offset(k, column), SWIZZLE == 16 ? DOWN : ACROSS, SWIZZLE == 16 ? ACROSS : DOWN)};
}

// Keeps the compiler from moving uses of these registers across this point. It emits no instruction.
__forceinline__ void pin_registers(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__forceinline__ void pin_registers(uint32_t& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <typename Item, int COUNT>
__forceinline__ void pin_registers(Item (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin_registers(values[i]);
}

// Comes before the first matmul, and between ordinary code's use of an accumulator or A fragment and the next matmul
// on it. Pass those arrays.
template <typename... Arrays>
__forceinline__ void wgmma_fence(Arrays&... arrays) {
  (pin_registers(arrays), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes the matmuls so far into a group.
__forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all groups but the latest PENDING. Pass the accumulators that are then finished and about to be read.
template <int PENDING, typename... Arrays>
__forceinline__ void wgmma_wait(Arrays&... arrays) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
  (pin_registers(arrays), ...);
}
