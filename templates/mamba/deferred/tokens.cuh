{% include "mamba/deferred/cache.cuh" %}
// The rows of x that are a sequence's new tokens.
struct NewTokens {
  int64_t start, end;

  __forceinline__ NewTokens(const OFFSET* cu_seqlens, uint32_t sequence, int64_t all_tokens) {
{% if has_cu_seqlens %}
    const auto offset = [&](uint32_t i) { return min(max(int64_t(cu_seqlens[i]), int64_t(0)), all_tokens); };
    start = offset(sequence), end = max(offset(sequence + 1), start);
{% else %}
    start = sequence, end = start + 1;
{% endif %}
  }

  __forceinline__ bool fit() const { return end - start <= CAPACITY; }
  __forceinline__ int count() const { return end - start; }

  // Where the first of them goes in the cache: after the kept tokens, unless those must be folded to make room.
  __forceinline__ int place_after(int kept) const { return kept + count() <= CAPACITY ? kept : 0; }
};
