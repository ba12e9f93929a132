{% include "token_merging/linkage/round.cuh" %}

// How many rows of a list come before `mine`. LANES neighbouring lanes share the counting.
template <int LANES> __forceinline__ uint32_t rank_in(const Row* list, uint32_t count, Candidate mine) {
  uint32_t rank = 0;
#pragma unroll 4
  for (uint32_t i = threadIdx.x % LANES; i < count; i += LANES) rank += list[i].best().beats(mine);
  return warp_sum<LANES>(rank);
}

// Gather the best rows, at most `slots` of them and in no order, and return their number. Also resets `clusters`.
// The rows are dealt into groups, whose leaders give a threshold that few other rows reach.
__forceinline__ uint32_t gather_best(const Sequence& s, Row* list) {
  __shared__ Row leaders[THREADS / 8];
  __shared__ uint32_t found;
  const uint32_t groups = (s.slots + 1) / 2, group = threadIdx.x / 8, part = threadIdx.x % 8, step = 8 * groups;
  const uint32_t start = group < groups ? group + part * groups : s.n;
  Row rows[8];
  const auto load_rows = [&](uint32_t first) {
#pragma unroll
    for (uint32_t k = 0, c = first; k < 8; ++k, c += step) rows[k] = c < s.n ? s.rows[c] : Row{};
  };

  Candidate leader{};
  for (uint32_t first = start; first < s.n; first += 8 * step) {
    load_rows(first);
#pragma unroll
    for (uint32_t k = 0, c = first; k < 8; ++k, c += step) {
      if (c < s.n) s.clusters[c] = {rows[k].size | NEVER << 16 | NEVER << 24};
      leader.keep_better(rows[k].best());
    }
  }
  leader = leader.best_in_warp<8>();
  if (part == 0) list[group] = {leader.merit, leader.pair, 0}, leaders[group] = {};
  __syncthreads();
  const uint32_t place = rank_in<8>(list, groups, leader);
  if (part == 0 && leader.merit) leaders[place] = list[group];

  for (uint32_t last = groups * 4 / 5;; last = last * 3 / 4) {
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    Candidate threshold = leaders[last].best();
    threshold.keep_better({1, 0});  // above the rows that have no candidate
    for (uint32_t first = start; first < s.n; first += 8 * step) {
      load_rows(first);
      uint32_t good = 0;
#pragma unroll
      for (uint32_t k = 0; k < 8; ++k) good |= !threshold.beats(rows[k].best()) << k;
      for (; good; good &= good - 1) {
        const uint32_t i = atomicAdd(&found, 1u);
        if (i < s.slots) list[i] = s.rows[first + (__ffs(good) - 1) * step];
      }
    }
    __syncthreads();
    const uint32_t count = found;
    if (count <= s.slots) return count;
    __syncthreads();
  }
}

// List the best rows in order. One whose pair is stale, or shares a cluster with an earlier pair, is searched, not joined.
__forceinline__ void list_passes(const Sequence& s) {
  __shared__ Row list[MOST_PASSES];
  __shared__ uint2 wanted[MOST_PASSES];
  const uint32_t count = gather_best(s, list), slot = threadIdx.x / 4, part = threadIdx.x % 4;
  Row pass = slot < count ? list[slot] : Row{};
  const uint32_t a = pass.best().row(), b = pass.best().partner();
  const uint32_t joined_size = pass.size + (slot < count ? s.clusters[b].size() : 0);
  const uint32_t rank = rank_in<4>(list, count, pass.best());
  if (part == 0 && slot < count) wanted[rank] = b == STALE ? make_uint2(~0u, ~0u) : make_uint2(a, b);
  __syncthreads();

  bool clashes = false;
#pragma unroll 4
  for (uint32_t i = part; i < rank; i += 4) clashes |= (wanted[i].y == a) | (wanted[i].y == b) | (wanted[i].x == b);
  const bool joining = !warp_sum<4>(uint32_t(clashes)) && b != STALE;
  if (part == 0 && slot < count) {
    if (joining) pass.size = joined_size, s.clusters[a].set_joined_at(rank), s.clusters[b].set_joined_at(rank);
    else pass.make_stale();
    s.clusters[a].set_listed_at(rank);
    s.passes[rank] = pass;
  }
  if (threadIdx.x >= count && threadIdx.x < s.slots) s.passes[threadIdx.x] = {};
  if (threadIdx.x == 0) s.progress->kept = count;
}
