// A sequence's tokens are sorted by cluster. A cluster of at least two CHUNKs is split into pieces of CHUNK tokens, the
// last of which takes the remainder too. A piece that starts at place p has slot p / CHUNK, which no other piece can.
// A sequence has a task for each slot, and then one for each cluster.
struct alignas(8) Member {
  int token;
  float mass;
};

struct alignas(16) Task {
  int sequence, cluster, start, count;  // the cluster's members are at [start, start + count)

  static __forceinline__ Task none() { return {0, -1, 0, 0}; }
  __forceinline__ int pieces() const { return count / CHUNK; }
  __forceinline__ bool is_split() const { return count >= 2 * CHUNK; }
};
