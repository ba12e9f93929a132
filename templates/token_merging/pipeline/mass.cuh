{% include "lib/lengths.cuh" %}

// Whether a token's mass is fixed at 1: it is protected, or its sequence is shorter than the number of clusters.
__forceinline__ bool is_kept(int64_t token, Lengths lengths, int64_t protect, int64_t num_clusters) {
  return {{ "token % lengths.most < protect" if has_protect else "false" }} ||
         {{ "lengths[token / lengths.most] < num_clusters" if has_num_clusters else "false" }};
}
