{% include "mamba/ssd_backward/states.cuh" %}
// Rounding the stored H and G to bf16 would cause nearly all the error of grad_A. The kernels that store them know what
// the rounding lost, so they work out what grad_A then misses, and parameter_sums.cu.j2 adds it.
//
// grad_A is the sum of the terms of chunk.cuh, each times the steps of the tokens that it passes through. With
// lost = H - the stored H, and elapsed[i] the sum of the steps of tokens 0 to i, a chunk's terms miss
//
//   the sum over i of  elapsed[i] carry[i] dy[i] . lost C[i]   +   elapsed[last] carry[last] <G, lost>
//
// G is not at hand. But it is the decayed sum of the later chunks' (dy^T * carry) C and of the final state's gradient, so
// the second part decays along with H until it meets them:
//
//   correction += the sum over i of  carry[i] dy[i] . (elapsed[i] lost + owed) C[i]
//   owed        = (owed + elapsed[last] lost) * carry[last]
//
// G's correction is the same in reverse, with x, B and remain * step for dy, C and carry, and with elapsed[j] the sum of
// the steps after token j. A correction is about 2^-9 of grad_A, so bf16 is precise enough for all its parts.

// One head's factors on `lost` and `owed` in one chunk.
struct alignas(16) CorrectionTable {
  float lost[CHUNK], owed[CHUNK];  // in each token's term
  float lost_onward, owed_onward;  // in the next chunk's `owed`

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
      const float weight = table.weight(token(i), !reverse), before = elapsed;
      elapsed += table.step[token(i)];
      owed[token(i)] = weight, lost[token(i)] = weight * (reverse ? before : elapsed);
    }
    if (lane == 31) owed_onward = table.carry(CHUNK - 1), lost_onward = owed_onward * elapsed;
  }
};

// A warp's 16 channels of one StateJob. For each chunk: open(), add() for all its tokens, and close().
struct Correction {
  Operand<T, WIDTH> lost, owed{};
  float sum = 0.0f;  // this lane's share

  __forceinline__ void open(const Tile<WIDTH>& state, const Operand<T, WIDTH>& stored) {
    lost = Operand<T, WIDTH>::of([&](Place p) { return state[p] - stored[p]; });
  }

  // `readout` is `lost` or `owed` times some tokens' keys. It and their `values` have a column for each token.
  template <int TOKENS> __forceinline__ void add(const Tile<TOKENS>& readout, const Operand<T, TOKENS>& values, const float* factors) {
    const auto factor = ColumnVector<TOKENS>::load(factors);
    ColumnVector<TOKENS> dots{};
    for_places<TOKENS>([&](Place p) { dots[p] = fmaf(readout[p], values[p], dots[p]); });
    for_places<TOKENS>([&](Place p) { if (p.down() == 0) sum = fmaf(dots[p], factor[p], sum); });
  }

  __forceinline__ void close(const CorrectionTable& table) {
    const float on_lost = table.lost_onward, on_owed = table.owed_onward;
    owed = Operand<T, WIDTH>::of([&](Place p) { return fmaf(lost[p], on_lost, owed[p] * on_owed); });
  }

  // After the last chunk, what is still owed meets the state that the opposite direction starts from.
  template <class Element>
  __forceinline__ void store(float* corrections, const StateJob& job, const Element* initial_state, const float* grad_final_state, int member, int row) {
    if (job.chunks > 0 && job.has_first_state(!job.reverse)) {
      const Tile<WIDTH> opposite = job.first_state(!job.reverse, initial_state, grad_final_state, member, row);
      for_places<WIDTH>([&](Place p) { sum = fmaf(owed[p], opposite[p], sum); });
    }
    const float total = warp_sum(sum);
    const int64_t slice = job.sequence * job.heads * SLICES + job.first_slice + member;
    if (threadIdx.x % 32 == 0) corrections[((slice * PASSES + job.pass) * 2 + job.reverse) * (CHANNELS / 16) + row / 16] = total;
  }
};
