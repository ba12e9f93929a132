{% include "lib/tile_mma.cuh" %}
{% include "mamba/ssd_backward/gradients_shared.cuh" %}
// One warp's 16 tokens of one slice: the formulas of chunk.cuh, in the order in which gradients.cu.j2 calls them.
//
// A token's own term (j = i) is kept out of the matmuls. It passes through no decay, and where decays are steep its
// rounding would swamp the terms that do.

// What a warp sums over a group's slices.
struct GroupSums {
  Tile<WIDTH> dB, dC;
  RowVector own_dscores;  // the diagonal of dscores
};

struct SliceWork {
  Shared& shared;
  Stage& stage;
  const StepTable& table;
  const float* skip;
  float* overlaps;
  int row;                             // the warp's first token
  RowVector direct{}, earlier{}, later{};  // this lane's shares of StepTerms

  __forceinline__ SliceWork(uint32_t slice, int row)
      : shared(shared_within_loop(slice)), stage(shared.stages[slice % 2]), table(shared.tables[slice % 2]), skip(shared.skips[slice % 2]),
        overlaps(shared.overlaps[slice % 2]), row(row) {}

  using Rows = Operand<T, CHANNELS>;
  __forceinline__ RowVector steps() const { return RowVector::load(table.step + row); }

  // The terms with H. Returns what H gives to y. The loads come first, or they would queue behind the matmuls' reads.
  __forceinline__ Tile<CHANNELS> from_entering_state(GroupSums& sums) {
    Tile<CHANNELS> y;
    const auto carry = RowVector::of([&](Place p) { return table.carry(row + p.row); });
    const auto dy = Rows::load(tile_view(stage.dy, row));
    Mma::start<WIDTH>(y, tile_view(shared.c, row), tile_view(shared.h).transposed(), false);
    Mma::start(sums.dC, Rows::of([&](Place p) { return dy[p] * carry[p]; }), tile_view(shared.h));
    Mma::wait<1>(y);
    for_places<CHANNELS>([&](Place p) { earlier[p] = fmaf(y[p], dy[p], earlier[p]); });
    Mma::wait(sums.dC);
    for_rows([&](Place p) { earlier[p] *= carry[p]; });
    y.scale(carry);
    return y;
  }

  // The terms with G. Returns what G gives to u.
  __forceinline__ Tile<CHANNELS> from_leaving_state(GroupSums& sums) {
    Tile<CHANNELS> u;
    const auto step = steps(), remain = RowVector::of([&](Place p) { return table.remain(row + p.row); });
    const auto x = Rows::load(tile_view(stage.x, row));
    Mma::start<WIDTH>(u, tile_view(shared.b, row), tile_view(shared.g).transposed(), false);
    Mma::start(sums.dB, Rows::of([&](Place p) { return x[p] * (remain[p] * step[p]); }), tile_view(shared.g));
    Mma::wait<1>(u);
    u.scale(remain);
    for_places<CHANNELS>([&](Place p) { direct[p] = fmaf(u[p], x[p], direct[p]); });
    for_rows([&](Place p) { later[p] = direct[p] * step[p]; });
    Mma::wait(sums.dB);
    return u;
  }

  // The term with both, which the loaders share: <G, H> is the trace of G H^T.
  __forceinline__ void from_both_states() {
    constexpr int BLOCKS = CHANNELS / 16 * WIDTH / 16, LOADER_WARPS = LOADERS / 32;
    Tile<16> products[2] = {};
#pragma unroll
    for (int first = 0; first < BLOCKS; first += LOADER_WARPS) {
      const uint32_t block = first + uint32_t(row) / 16 % LOADER_WARPS;
      if (BLOCKS % LOADER_WARPS && block >= BLOCKS) break;
      const auto part = [&](StateTile& tile) { return tile_view(tile, block % (CHANNELS / 16) * 16, block / (CHANNELS / 16) * 16); };
      WarpMma::start<16>(products[first / LOADER_WARPS % 2], part(shared.g), part(shared.h).transposed());
    }
    float overlap = 0.0f;
    for_places<16>([&](Place p) { overlap += p.row == p.column ? products[0][p] + products[1][p] : 0.0f; });
    overlap = warp_sum(overlap) * table.carry(CHUNK - 1);
    if (threadIdx.x % 32 == 0) overlaps[row / 16] = overlap;
    Mma::fence_shared();  // before TMA fills the tiles again
  }

  // The terms between a token j of this warp and the later tokens i of the chunk. The matmuls of each piece run while the
  // sums of the one before are stored.
  __forceinline__ void from_later_tokens(Tile<CHANNELS>& u) {
    const auto step = steps();
    RowVector outgoing{};  // pair[j][i] / step[j], summed over i
    Tile<PIECE> scores, dots, decay;
    const auto start_piece = [&](int first) {
      Mma::start<WIDTH>(scores, tile_view(shared.b, row), tile_view(shared.c, first).transposed(), false);
      Mma::start<CHANNELS>(dots, tile_view(stage.x, row), tile_view(stage.dy, first).transposed(), false);
    };
    const auto find_decay = [&](int first) {
      decay = table.decays<PIECE>(row, first);
      decay.keep_upper(row - first + 1);
    };
    const auto finish_piece = [&](int first, bool more) {
      Tile<PIECE> dscores = shared.dscores.load(row, first);
      ColumnVector<PIECE> incoming{};  // pair[j][i], summed over j
      const auto masked = Operand<T, PIECE>::of([&](Place p) {
        const float weighted = dots[p] * decay[p], pair = weighted * scores[p];
        outgoing[p] += pair;
        incoming[p] = fmaf(pair, step[p], incoming[p]);
        dscores[p] = fmaf(weighted, step[p], dscores[p]);
        return scores[p] * decay[p];
      });
      shared.dscores.store(row, first, dscores);
      Mma::start(u, masked, tile_view(stage.dy, first));
      if (more) start_piece(first + PIECE);
      incoming.store_sums(shared.sums.pairs[row / 16] + first);
      if (more) find_decay(first + PIECE), Mma::wait(u, scores, dots);
      else Mma::wait(u);
    };

    start_piece(band_start(row)), find_decay(band_start(row)), Mma::wait(scores, dots);
#pragma unroll 1
    for (int first = band_start(row); first < CHUNK - PIECE; first += PIECE) finish_piece(first, true);
    finish_piece(CHUNK - PIECE, false);
    // Summed from token k on, incoming - outgoing leaves the pairs with j < k <= i.
    for_rows([&](Place p) { direct[p] += outgoing[p], earlier[p] -= outgoing[p] * step[p]; });
  }

  // Adds each token's own term, leaves dx in place of the warp's rows of x, and leaves its SliceSums.
  __forceinline__ void finish(const Tile<CHANNELS>& u, GroupSums& sums) {
    const auto step = steps(), own_scores = RowVector::load(shared.own_scores + row);
    const auto x = Rows::load(tile_view(stage.x, row)), dy = Rows::load(tile_view(stage.dy, row));
{% if has_D %}
    const auto D = ColumnVector<CHANNELS>::load(skip);
{% endif %}
    const auto dx = Rows::of([&](Place p) { return fmaf(step[p], fmaf(own_scores[p], dy[p], u[p]), {{ "D[p] * dy[p]" if has_D else "0.0f" }}); });
    Mma::sync();  // the other warps' matmuls have read x
    dx.store(tile_view(stage.x, row));

    RowVector own{};
    ColumnVector<CHANNELS> skips{};
    for_places<CHANNELS>([&](Place p) { own[p] = fmaf(x[p], dy[p], own[p]), skips[p] = fmaf(x[p], dy[p], skips[p]); });
    for_rows([&](Place p) { direct[p] += own[p] * own_scores[p], sums.own_dscores[p] += own[p] * step[p]; });
    if constexpr (SUMS_SKIPS) skips.store_sums(shared.sums.skips[row / 16]);
    direct.summed().store(shared.sums.rows.direct + row);
    earlier.summed().store(shared.sums.rows.earlier + row);
    later.summed().store(shared.sums.rows.later + row);
    __syncwarp();
  }

  // Adds what the chunk's own tokens give to y, as the forward does. Only the gate's gradient needs y.
  __forceinline__ void complete_output(Tile<CHANNELS>& y) {
#pragma unroll 1
    for (int first = 0; first < band_end(row); first += PIECE) {
      Tile<PIECE> masked;
      Mma::start<WIDTH>(masked, tile_view(shared.c, row), tile_view(shared.b, first).transposed(), false);
      Mma::wait(masked);
      for_places<PIECE>([&](Place p) { masked[p] *= fast_exp2(table.between(first + p.column, row + p.row)) * table.step[first + p.column]; });
      masked.keep_lower(row - first);
      Mma::start(y, Operand<T, PIECE>::round(masked), tile_view(stage.x, first));
      Mma::wait(y);
    }
{% if has_D %}
    const auto x = Rows::load(tile_view(stage.x, row));
    for_places<CHANNELS>([&](Place p) { y[p] = fmaf(skip[p.column], x[p], y[p]); });
{% endif %}
  }
};

// B . C for each of a warp's tokens.
__forceinline__ void find_own_scores(Shared& shared, int row) {
  RowVector scores{};
#pragma unroll 1
  for (int column = 0; column < WIDTH; column += 16) {
    const auto b = Operand<T, 16>::load(tile_view(shared.b, row, column)), c = Operand<T, 16>::load(tile_view(shared.c, row, column));
    for_places<16>([&](Place p) { scores[p] = fmaf(b[p], c[p], scores[p]); });
  }
  scores.summed().store(shared.own_scores + row);
}

// Adds up a slice's SliceSums over the warps, into its head's StepTerms and its channels' part of grad_D.
// The last warps do it, since they have the fewest pieces.
__forceinline__ void publish(const SliceSums& sums, const float* overlaps, StepTerms& terms, bool add, float* skips, int channels) {
  const int token = THREADS - 1 - threadIdx.x;
  if (token >= CHUNK) return;
  float direct = sums.rows.direct[token], earlier = sums.rows.earlier[token], later = sums.rows.later[token];
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
    if (16 * warp < band_end(token)) earlier += sums.pairs[warp][token];
    if (token == CHUNK - 1 && is_loader(16 * warp)) earlier += overlaps[warp];
  }
  if (add) direct += terms.direct[token], earlier += terms.earlier[token], later += terms.later[token];
  terms.direct[token] = direct, terms.earlier[token] = earlier, terms.later[token] = later;

  for (int channel = token; SUMS_SKIPS && channel < min(channels, CHANNELS); channel += CHUNK) {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += sums.skips[warp][channel];
    skips[channel] = sum;
  }
}

// dB += dscores C and dC += dscores^T B, once dscores has all the slices. The whole block calls it.
__forceinline__ void add_score_gradients(GroupSums& sums, Shared& shared, int row) {
  const RowVector own = sums.own_dscores.summed();
  if (threadIdx.x % 4 == 0) for_rows([&](Place p) { shared.dscores.at(row + p.row, row + p.row) = own[p]; });
  __syncthreads();
#pragma unroll 1
  for (int first = band_start(row); first < CHUNK; first += PIECE) {
    Mma::start(sums.dB, Operand<T, PIECE>::round(shared.dscores.load(row, first)), tile_view(shared.c, first));
    Mma::wait(sums.dB);
  }
#pragma unroll 1
  for (int first = 0; first < band_end(row); first += PIECE) {
    Mma::start(sums.dC, Operand<T, PIECE>::of([&](Place p) { return shared.dscores.at(first + p.column, row + p.row); }), tile_view(shared.b, first));
    Mma::wait(sums.dC);
  }
}

// Stores a warp's rows of dB and dC, by way of the tiles of B and C. The whole block calls it.
__forceinline__ void store_group_sums(GlobalMatrix<T> grad_B, GlobalMatrix<T> grad_C, const GroupSums& sums, Shared& shared, int row) {
  __syncthreads();
  Operand<T, WIDTH>::round(sums.dB).store(tile_view(shared.b, row));
  Operand<T, WIDTH>::round(sums.dC).store(tile_view(shared.c, row));
  __syncwarp();
  store_rows<WIDTH>(grad_B, tile_view(shared.b, row));
  store_rows<WIDTH>(grad_C, tile_view(shared.c, row));
}
