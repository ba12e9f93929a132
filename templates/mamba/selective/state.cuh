{% include "lib/tile.cuh" %}
// The state of 16 channels in one warp's registers, laid out as a Tile whose rows are channels, in slices of 8 columns.
struct WarpState {
  float h[SLICES][4];

  // Calls `visit(value, channel, n)` for each of this lane's values that exists, given how many channels do.
  template <class Visit> __forceinline__ void for_each(int64_t channels, Visit visit) {
    for_places<8 * SLICES>([&](Place p) {
      const int channel = Place(0).row + p.down(), n = p.across() / 8 * 8 + Place(0).column + p.across() % 8;
      if (channel < channels && (STATE_DIM % 8 == 0 || n < STATE_DIM)) visit(h[p.index / 4][p.index % 4], channel, n);
    });
  }

  // Passes one chunk. `decay` is p[7] for the lane's two channels. `values` comes in as w[7][2t] and w[7][2t + 1] for
  // each, and if READ goes out as C[2t] . h and C[2t + 1] . h, with the state from before the chunk.
  template <bool READ>
  __forceinline__ void advance(float (&values)[4], const float (&decay)[2], const Fragment (&fragments)[SLICES][32]) {
    const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 800
    float large[4] = {}, small[2][4] = {};
    const Halves weights(values, true);
    // Reading all of the state before any of it changes is faster, but a large state leaves no registers for that.
    constexpr bool READ_FIRST = SLICES <= 16;
    const auto read = [&](int slice) { split_product(large, small[slice % 2], h[slice], fragments[slice][lane].c); };
#pragma unroll
    for (int slice = 0; READ && READ_FIRST && slice < SLICES; ++slice) read(slice);
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if constexpr (READ && !READ_FIRST) read(slice);
      // Tensor cores truncate their sums. Adding to the state outside them keeps that bias from building up.
      float added[4] = {};
      split_product(added, added, weights, fragments[slice][lane].b);
#pragma unroll
      for (int i = 0; i < 4; ++i) h[slice][i] = fmaf(decay[i / 2], h[slice][i], added[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = large[i] + (small[0][i] + small[1][i]);
#else
    // Without tf32 the same sums are plain multiply-adds, two tokens at a time.
    const int t = lane % 4;
    float readout[4] = {};
#pragma unroll 1
    for (int pair = 0; READ && pair < 4; ++pair) {
      float sums[4] = {};
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 c = fragments[slice][(2 * pair + i % 2) * 4 + t].c;
          sums[i] = fmaf(c.x, h[slice][i / 2 * 2], fmaf(c.y, h[slice][i / 2 * 2 + 1], sums[i]));
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float sum = warp_sum<4>(sums[i]);
        if (pair == t) readout[i] = sum;
      }
    }
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      float w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) w[i] = __shfl_sync(~0u, values[i], pair, 4);
      const float kept[2] = {pair == 0 ? decay[0] : 1.0f, pair == 0 ? decay[1] : 1.0f};
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 b = fragments[slice][(2 * t + i % 2) * 4 + pair].b;
          h[slice][i] = fmaf(kept[i / 2], h[slice][i], fmaf(b.x, w[i / 2 * 2], b.y * w[i / 2 * 2 + 1]));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = readout[i];
#endif
  }
};
