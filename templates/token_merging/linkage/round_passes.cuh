{% include "token_merging/linkage/round.cuh" %}

// Make pass i as if those before it had been made, and give up the later passes that one of its pairs would come before.
__forceinline__ void try_pass(const Sequence& s, uint32_t i, uint32_t wanted_joins) {
  __shared__ Candidate leaders[2][THREADS / 32];
  const uint32_t joins = s.progress->joins, lane = threadIdx.x % 32;
  const Row pass = s.passes[i], other = threadIdx.x < s.slots ? s.passes[threadIdx.x] : Row{};
  const uint32_t a = pass.best().row(), b = pass.best().partner();
  const bool joining = b != STALE, after_other = threadIdx.x < i && other.best().partner() != STALE;
  if (!pass.merit || s.clusters[a].absorbed_before(i)) return;

  Candidate of_a{}, of_all{};
  const auto consider = [&](uint32_t c, uint32_t size, double with_a, double with_b) {
    const double sum = nan_as_lowest(with_a + with_b);
    const Candidate candidate = Candidate::of(sum / double(pass.size * size), min(a, c), max(a, c));
    if (c > a) of_a.keep_better(candidate);
    of_all.keep_better(candidate);
    if (joining) s.new_sums[i * s.n + c] = sum;
  };
  for (uint32_t first = threadIdx.x; first < s.n; first += THREADS * LOADS) {
    // Start all the loads before any is needed.
    uint32_t sizes[LOADS];
    double with_a[LOADS], with_b[LOADS];
#pragma unroll
    for (int k = 0; k < LOADS; ++k) {
      const uint32_t c = first + k * THREADS;
      const Cluster cluster = c < s.n && (joining || c > a) ? s.clusters[c] : Cluster{};
      sizes[k] = cluster.joined_at() > i ? cluster.size() : 0;
    }
#pragma unroll
    for (int k = 0; k < LOADS; ++k) {
      with_a[k] = sizes[k] ? s.sum(a, first + k * THREADS) : 0.0;
      with_b[k] = sizes[k] && joining ? s.sum(b, first + k * THREADS) : 0.0;
    }
#pragma unroll
    for (int k = 0; k < LOADS; ++k)
      if (sizes[k]) consider(first + k * THREADS, sizes[k], with_a[k], with_b[k]);
  }
  // The clusters that earlier passes make. Their halves are added first, as they would be one join at a time.
  const uint32_t c = other.best().row(), d = other.best().partner();
  if (after_other && (joining || c > a)) {
    const double ac = s.sum(a, c), ad = s.sum(a, d), bc = joining ? s.sum(b, c) : 0.0, bd = joining ? s.sum(b, d) : 0.0;
    consider(c, other.size, nan_as_lowest(ac + ad), nan_as_lowest(bc + bd));
  }

  of_a = of_a.best_in_warp(), of_all = of_all.best_in_warp();
  if (lane == 0) leaders[0][threadIdx.x / 32] = of_a, leaders[1][threadIdx.x / 32] = of_all;
  const bool surplus = joins + __syncthreads_count(after_other) >= wanted_joins;
  of_a = leaders[0][lane % (THREADS / 32)].best_in_warp(), of_all = leaders[1][lane % (THREADS / 32)].best_in_warp();
  const uint32_t unbeaten = __syncthreads_count(other.merit && !of_all.beats(other.best()));
  if (threadIdx.x == 0) {
    s.results[i] = {of_a.merit, of_a.pair, pass.size};
    atomicMin(&s.progress->kept, surplus ? i : max(unbeaten, i + 1));
  }
}

// Apply the kept passes to 32 clusters, one for each lane. The warps share out the joins.
__forceinline__ void keep_passes(const Sequence& s, uint32_t first) {
  constexpr uint32_t WARPS = THREADS / 32;
  __shared__ Candidate newcomers[WARPS][32];
  const uint32_t kept = s.progress->kept, lane = threadIdx.x % 32, warp = threadIdx.x / 32, c = first + lane;
  const Cluster cluster = c < s.n ? s.clusters[c] : Cluster{};
  const bool alive = cluster.size() && !cluster.absorbed_before(kept), renewed = alive && cluster.listed_at() < kept;
  Row row = renewed ? s.results[cluster.listed_at()] : alive ? s.rows[c] : Row{};

  // The sum between two new clusters comes from the later of their joins.
  Row passes[MOST_PASSES / WARPS];
  double sums[MOST_PASSES / WARPS];
  const uint32_t earliest = cluster.joined_at() < kept ? cluster.joined_at() + 1 : 0;
#pragma unroll
  for (uint32_t k = 0, i = warp; k < MOST_PASSES / WARPS; ++k, i += WARPS) {
    passes[k] = s.passes[min(i, s.slots - 1)];
    if (!alive || i < earliest || i >= kept || passes[k].best().partner() == STALE) passes[k].size = 0;
    sums[k] = passes[k].size ? s.new_sums[i * s.n + c] : 0.0;
  }
  const uint32_t partner_joined_at = row.merit ? s.clusters[row.best().partner()].joined_at() : NEVER;

  // A new cluster's mean lies between its halves', so only a tie or a rounding can make it a row's best.
  const double mean = row.best().mean(), surely_worse = (mean - fabs(mean) * 0x1p-40) * row.size;
  Candidate newcomer{};
#pragma unroll
  for (uint32_t k = 0; k < MOST_PASSES / WARPS; ++k) {
    if (!passes[k].size) continue;
    const uint32_t a = passes[k].best().row();
    s.sum(a, c) = sums[k];
    if (c < a && !(sums[k] < surely_worse * passes[k].size))
      newcomer.keep_better(Candidate::of(sums[k] / double(passes[k].size * row.size), c, a));
  }
  newcomers[warp][lane] = newcomer;
  const bool any_newcomer = __syncthreads_or(newcomer.merit != 0);

  if (warp || !cluster.size()) return;
  for (uint32_t w = 1; any_newcomer && w < WARPS; ++w) newcomer.keep_better(newcomers[w][lane]);
  if (!alive) row.pair = s.passes[cluster.joined_at()].best().row();
  else if (!row.best().beats(newcomer)) row = {newcomer.merit, newcomer.pair, row.size};
  else if (partner_joined_at < kept && (!renewed || partner_joined_at > cluster.listed_at())) row.make_stale();
  s.rows[c] = row;
  if (!alive) atomicAdd(&s.progress->joins, 1u);
}
