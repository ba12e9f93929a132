{% include "lib/lengths.cuh" %}
{% include "lib/reduce.cuh" %}

// The tokens of a sequence that are clustered: `count` from `first` on, into `clusters`. Those before are protected, and
// those after are padding. The rest of the linkage numbers tokens from `first`.
struct Clustered {
  static constexpr bool WHOLE = !PADDED && {{ "false" if has_protect else "true" }};  // every token is clustered
  uint32_t first, count, clusters;

  __forceinline__ Clustered(int64_t length, int64_t protect, int64_t num_clusters)
      : first(WHOLE ? 0 : min(protect, length)), count(length - first),
        clusters(WHOLE ? num_clusters : min(max(num_clusters - protect, int64_t(1)), length - first)) {}
};
#define CLUSTERED(sequence) Clustered(Lengths{lengths, N}[sequence], {{ "protect" if has_protect else 0 }}, num_clusters)

// A cluster is named by its first token. The sums over pairs of clusters form an upper triangle, row after row.
__forceinline__ uint32_t pair_index(uint32_t row, uint32_t column, uint32_t n) {
  return row * (2 * n - row - 3) / 2 + column - 1;
}

__forceinline__ double nan_as_lowest(double sum) { return sum == sum ? sum : -HUGE_VAL; }

// Two clusters that might be joined, as integers that sort in order of merit. All zeros is no candidate.
struct Candidate {
  uint64_t merit;  // the mean similarity
  uint32_t pair;   // the complement of (row, partner), so that a tie goes to the smallest

  static __forceinline__ Candidate of(double mean, uint32_t row, uint32_t partner) {
    const int64_t bits = __double_as_longlong(mean == 0.0 ? 0.0 : mean);
    return {uint64_t(bits ^ (bits >> 63 | INT64_MIN)), ~(row << 16 | partner)};
  }
  __forceinline__ double mean() const { return __longlong_as_double(merit ^ (~int64_t(merit) >> 63 | INT64_MIN)); }
  __forceinline__ uint32_t row() const { return ~pair >> 16; }
  __forceinline__ uint32_t partner() const { return ~pair & 0xffff; }
  __forceinline__ bool beats(Candidate other) const {  // || and && would become branches
    return (merit > other.merit) | ((merit == other.merit) & (pair > other.pair));
  }
  __forceinline__ void keep_better(Candidate other) {
    if (other.beats(*this)) *this = other;
  }
  template <int WIDTH = 32> __forceinline__ Candidate best_in_warp() const {
    const uint32_t high = warp_max<WIDTH>(uint32_t(merit >> 32));
    const uint32_t low = warp_max<WIDTH>(uint32_t(merit >> 32) == high ? uint32_t(merit) : 0u);
    const uint64_t top = uint64_t(high) << 32 | low;
    return {top, warp_max<WIDTH>(merit == top ? pair : 0u)};
  }
};

// What is known of one row of the triangle: its best candidate, and the tokens in its cluster.
// If its partner is STALE, the merit is only an upper bound. A row that has been joined to an earlier one has merit and
// size 0, and that row's number in place of its pair.
constexpr uint32_t STALE = 0;
struct alignas(16) Row {
  uint64_t merit;
  uint32_t pair, size;
  __forceinline__ Candidate best() const { return {merit, pair}; }
  __forceinline__ void make_stale() { pair |= 0xffff; }
};

// How far a sequence has come, where linkage_rounds.cu.j2 and linkage_join.cu.j2 take turns.
struct Progress {
  uint32_t joins;
  uint32_t earlier_joins;  // when the rounds began their turn
  uint32_t kept;           // passes of this round
};
