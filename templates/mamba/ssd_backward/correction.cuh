{% include "mamba/ssd_backward/states.cuh" %}
// Rounding the stored H and G to bf16 would give grad_A a relative error of about 1e-3. The kernels that store them know
// what the rounding lost, so with CORRECTS they work out what grad_A then misses, and parameter_sums.cu.j2 adds it.
//
// grad_A is the sum of the terms of chunk.cuh, each times the steps of the tokens that it passes through. With
// residual = H - the stored H, and elapsed[i] the sum of the steps of tokens 0 to i, a chunk's terms miss
//
//   the sum over i of  elapsed[i] carry[i] dy[i] . residual C[i]   +   elapsed[last] carry[last] <G, residual>
//
// Another block is still computing G. But G is the decayed sum of the later chunks' (dy^T * carry) C and of the final
// state's gradient. So the residuals are carried forward to meet those, in a matrix that starts at zero and decays as H does:
//
//   correction += the sum over i of  carry[i] dy[i] . (elapsed[i] residual + carried) C[i]
//   carried     = (carried + elapsed[last] residual) * carry[last]
//
// G's correction is the same in reverse, with x, B and remain * step for dy, C and carry, and with elapsed[j] the sum of
// the steps after token j. A correction is a thousandth of grad_A, so bf16 is precise enough for all its parts.

// One head's factors in those two lines, for one chunk.
struct alignas(16) CorrectionFactors {
  float on_residual[CHUNK], on_carried[CHUNK];  // in the first, for each token
  float gain, decay;                            // in the second, on `residual` and on `carried`

  // One warp calls it, with a run of tokens in each lane.
  __forceinline__ void fill(const StepTable& table, bool reverse) {
    constexpr int RUN = CHUNK / 32;
    const int lane = threadIdx.x % 32;
    const auto token = [&](int i) { return reverse ? CHUNK - 1 - lane * RUN - i : lane * RUN + i; };
    float run = 0.0f;
#pragma unroll
    for (int i = 0; i < RUN; ++i) run += table.step[token(i)];
    float elapsed = sum_of_lanes_before(run);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      const float opposite_weight = table.weight(token(i), !reverse), before = elapsed;
      elapsed += table.step[token(i)];
      on_carried[token(i)] = opposite_weight, on_residual[token(i)] = opposite_weight * (reverse ? before : elapsed);
    }
    if (lane == 31) decay = table.carry(CHUNK - 1), gain = decay * elapsed;
  }
};

// A warp's 16 channels of one StateJob. For each chunk: open(), add() for all its tokens, and close().
struct Correction {
  Operand<T, WIDTH> residual, carried{};
  float sum = 0.0f;  // this lane's share

  __forceinline__ void open(const Tile<WIDTH>& state, const Operand<T, WIDTH>& stored) {
    residual = Operand<T, WIDTH>::of([&](Place p) { return state[p] - stored[p]; });
  }

  // `readout` is `residual` or `carried` times some tokens' keys. It and their `values` have a column for each token.
  template <int TOKENS> __forceinline__ void add(const Tile<TOKENS>& readout, const Operand<T, TOKENS>& values, const float* factors) {
    const auto factor = ColumnVector<TOKENS>::load(factors);
    ColumnVector<TOKENS> dots{};
    for_places<TOKENS>([&](Place p) { dots[p] = fmaf(readout[p], values[p], dots[p]); });
    for_places<TOKENS>([&](Place p) { if (p.down() == 0) sum = fmaf(dots[p], factor[p], sum); });
  }

  // It adds the change to `carried`, since bf16 would round a slow decay to 1.
  __forceinline__ void close(const CorrectionFactors& factors) {
    const auto twice = [](float factor) { return pack2<bf16>(factor, factor); };
    const uint32_t gain = twice(factors.gain), loss = twice(factors.decay - 1.0f);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) {
      uint32_t& pair = carried.blocks[i / 4].words[i % 4];
      const uint32_t change = fma2<bf16>(pair, loss, fma2<bf16>(residual.blocks[i / 4].words[i % 4], gain, 0));
      pair = fma2<bf16>(pair, twice(1.0f), change);
    }
  }

  // After the last chunk, `carried` meets the state that the opposite direction starts from. `corrections` has a number for
  // each sequence, slice, pass, direction and warp.
  template <class Element>
  __forceinline__ void store(float* corrections, const StateJob& job, const Element* initial_state, const float* grad_final_state, int member, int row) {
    if (job.chunks > 0 && job.has_first_state(!job.reverse)) {
      const Tile<WIDTH> opposite = job.first_state(!job.reverse, initial_state, grad_final_state, member, row);
      for_places<WIDTH>([&](Place p) { sum = fmaf(carried[p], opposite[p], sum); });
    }
    // Steps near f32's limit can overflow `elapsed` alone. A NaN in the inputs reaches grad_A through its terms.
    const float total = warp_sum(sum), finite = isfinite(total) ? total : 0.0f;
    const int64_t slice = job.sequence * job.heads * SLICES + job.first_slice + member;
    if (threadIdx.x % 32 == 0) corrections[((slice * PASSES + job.pass) * 2 + job.reverse) * (CHANNELS / 16) + row / 16] = finite;
  }
};
