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

  // For a thread's accumulator d[i], and the columns of d[i] and d[i + 1] with i even.
  __forceinline__ float row(int i) const { return rows[threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8]; }
  __forceinline__ float2 column_pair(int i) const { return reinterpret_cast<const float2*>(columns)[i / 4 * 4 + threadIdx.x % 4]; }

  // d[i] as it would be without the tokens' multipliers, if those are the margins.
  __forceinline__ float unscaled(float dot, int i) const {
    const float2 pair = column_pair(i);
    return dot * inverse_power(row(i)) * inverse_power(i % 2 ? pair.y : pair.x);
  }
};

// Multiplies a tile, and has fetch() fill margins in the workspace: during the matmuls, if they leave it alone.
// Each thread then sees its own copies.
template <class Fetch, class Work>
__forceinline__ void multiply_and_fetch(Gram& gram, float (&d)[WIDTH / 2], const GramTile& tile, Fetch fetch, Work meanwhile) {
  if constexpr (!Gram::KEEPS_WORKSPACE) gram.multiply(d, tile, meanwhile);
  group_sync(gram.group);
  fetch();
  copy_async_commit();
  if constexpr (Gram::KEEPS_WORKSPACE) gram.multiply(d, tile, meanwhile);
  copy_async_wait<0>();
}
