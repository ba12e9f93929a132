{% include "token_merging/linkage/pairs.cuh" %}

// What the steps of a round share; see linkage_rounds.cu.j2. Each step is called by a whole block.
constexpr uint32_t NEVER = 0xff;
static_assert(MOST_PASSES <= NEVER && THREADS == 4 * MOST_PASSES, "a pass has a one-byte number, and four lanes rank it");

// A cluster as the round begins, with the pass that joins it and the pass over its own row.
// It is one word, since the compiler would move fields one by one.
struct Cluster {
  uint32_t word;
  __forceinline__ uint32_t size() const { return word & 0xffff; }
  __forceinline__ uint32_t joined_at() const { return word >> 16 & 0xff; }
  __forceinline__ uint32_t listed_at() const { return word >> 24; }
  __forceinline__ void set_joined_at(uint32_t pass) { reinterpret_cast<uint8_t*>(this)[2] = pass; }
  __forceinline__ void set_listed_at(uint32_t pass) { reinterpret_cast<uint8_t*>(this)[3] = pass; }
  __forceinline__ bool absorbed_before(uint32_t pass) const { return joined_at() < pass && joined_at() != listed_at(); }
};

struct Sequence {
  uint32_t n, slots;
  double* sums;
  Row* rows;
  Cluster* clusters;
  Progress* progress;
  Row* passes;       // best first: a pair to join, or a stale one whose row to search, with the size that results
  Row* results;      // each pass's row afterwards
  double* new_sums;  // for each join, the new cluster's sums with all the others
  __forceinline__ double& sum(uint32_t a, uint32_t b) const { return sums[pair_index(min(a, b), max(a, b), n)]; }
};
