{% include "lib/async_copy.cuh" %}
// The reciprocal of a power of two.
__forceinline__ float inverse_power(float power) { return __uint_as_float(0x7f000000u - __float_as_uint(power)); }

// One float for each of the tokens of a group's share of a tile: its WIDTH columns and its 64 rows.
// They are copied straight into shared memory, since the matmuls leave no registers for them to wait in.
struct alignas(8) Margins {
  float columns[WIDTH], rows[GROUP_ROWS];

  // The whole group calls it. copy_async_commit(), copy_async_wait() and group_sync() follow.
  __forceinline__ void fetch(const float* values, const GramTile& tile, int tokens, int group) {
    const int member = threadIdx.x % GROUP_THREADS;
    const auto copy = [&](float* target, int token) {
      copy_async<4>(target, values + tile.matrix * tokens + min(token, tile.length - 1));
    };
#pragma unroll
    for (int i = 0; i < WIDTH; i += GROUP_THREADS) copy(columns + i + member, tile.column + i + member);
    if (member < GROUP_ROWS) copy(rows + member, tile.row + group * GROUP_ROWS + member);
  }

  __forceinline__ RowVector of_rows() const { return RowVector::load(rows + row_in_group()); }

  // Those of a place's column and of its neighbour, the even one first.
  __forceinline__ float2 column_pair(Place p) const { return *reinterpret_cast<const float2*>(columns + Place(p.index / 4 * 4).column); }

  // A dot product as it would be without the tokens' multipliers, if those are the margins.
  __forceinline__ float unscaled(float dot, Place p) const {
    const float2 pair = column_pair(p);
    return dot * inverse_power(of_rows()[p]) * inverse_power(p.index % 2 ? pair.y : pair.x);
  }
};

// Multiplies a tile, and has fetch() fill margins in the workspace: during the matmuls, if they leave it alone.
// Each thread then sees its own copies.
template <class Fetch, class Work>
__forceinline__ void multiply_and_fetch(Gram& gram, Tile<WIDTH>& d, const GramTile& tile, Fetch fetch, Work meanwhile) {
  if constexpr (!Gram::KEEPS_WORKSPACE) gram.multiply(d, tile, meanwhile);
  group_sync(gram.group);
  fetch();
  copy_async_commit();
  if constexpr (Gram::KEEPS_WORKSPACE) gram.multiply(d, tile, meanwhile);
  copy_async_wait<0>();
}
