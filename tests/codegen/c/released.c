/* The library's C functions as release 0.1.0 declared them. A compiler refuses a header that declares one otherwise. */
#include "opspec.h"

int opspec_attention_entropy(const void *x, int x_has_L, const float *scale, void *out, opspec_dtype T, opspec_dtype R,
    int64_t L, int64_t B, int64_t N, int64_t D, void *, size_t, void *);
int opspec_attention_figures(const void *raw_keys, const void *decoded_keys, const void *raw_values,
    const void *decoded_values, const void *query, int64_t top_k, double *figures, opspec_dtype F, int64_t BATCH,
    int64_t T, int64_t D, int64_t DV, int64_t G, void *, size_t, void *);
int opspec_average_linkage(const void *similarity, int32_t *labels, opspec_dtype T, int64_t B, int64_t N,
    int64_t num_clusters, void *, size_t, void *);
int opspec_block_dequant(const void *q, const float *scale, void *out, opspec_dtype T, int64_t BATCH, int64_t M,
    int64_t K, void *, size_t, void *);
int opspec_cosine_similarity(const void *x, float eps, void *out, opspec_dtype T, int64_t B, int64_t N, int64_t D,
    void *, size_t, void *);
int opspec_dispatch_probability(const void *topk_ids, const float *log2phy_prob, const void *log2phy_map,
    const float *random_vals, uint64_t seed, uint64_t offset, void *out, opspec_dtype ID, opspec_dtype SLOT,
    int64_t IDS, int64_t E, int64_t MAX_COPIES, void *, size_t, void *);
int opspec_find_nonfinite(const void *x, uint32_t *found, opspec_dtype F, int64_t BATCH, void *, size_t, void *);
int opspec_fused_stack_quant(const void *const *xs, int pow2, float eps, void *q, float *scale, opspec_dtype T,
    int64_t N, int64_t M, int64_t K, void *, size_t, void *);
int opspec_fused_stack_transpose_quant(const void *const *xs, int pow2, float eps, void *q, float *scale,
    opspec_dtype T, int64_t N, int64_t M, int64_t K, void *, size_t, void *);
int opspec_gumbel_logits(const void *saliency, float temperature, uint64_t seed, uint64_t offset, void *out,
    opspec_dtype T, int64_t B, int64_t N, void *, size_t, void *);
int opspec_gumbel_softmax(const void *saliency, float temperature, uint64_t seed, uint64_t offset, void *out,
    opspec_dtype T, int64_t B, int64_t N, void *, size_t, void *);
int opspec_last_layer(const void *x, int x_has_L, void *out, opspec_dtype T, int64_t L, int64_t B, int64_t N, int64_t D,
    void *, size_t, void *);
int opspec_normalised_exponentials(const void *logits, float *probabilities, opspec_dtype F, int64_t BATCH, int64_t T,
    void *, size_t, void *);
int opspec_saliency_merge(const void *x, const void *mass, const void *labels, void *out, opspec_dtype T,
    opspec_dtype MASS, opspec_dtype LABEL, int64_t B, int64_t N, int64_t D, int64_t num_clusters,
    void *, size_t, void *);
int opspec_scaled_dots(const void *query, const void *keys, float *logits, opspec_dtype F, int64_t BATCH, int64_t D,
    int64_t T, void *, size_t, void *);
int opspec_selective_scan(const void *u, const int64_t *u_strides, const void *dt, const int64_t *dt_strides,
    const float *A, const void *B, const int64_t *B_strides, const void *C, const int64_t *C_strides, const float *D,
    float *state, int fp8_input, void *y, opspec_dtype T, int64_t BATCH, int64_t LENGTH, int64_t CHANNELS,
    int64_t STATE_DIM, void *, size_t, void *);
int opspec_selective_step(const void *u, const int64_t *u_strides, const void *dt, const int64_t *dt_strides,
    const float *A, const void *B, const int64_t *B_strides, const void *C, const int64_t *C_strides, const float *D,
    float *state, int fp8_input, void *y, opspec_dtype T, int64_t BATCH, int64_t CHANNELS, int64_t STATE_DIM,
    void *, size_t, void *);
int opspec_ssd_scan(const void *x, const int64_t *x_strides, const void *dt, const int64_t *dt_strides, const void *A,
    const void *B, const int64_t *B_strides, const void *C, const int64_t *C_strides, const void *D, int D_has_HEAD_DIM,
    const void *z, const int64_t *z_strides, const void *dt_bias, int dt_softplus, const float *dt_limit,
    const float *initial_state, const void *cu_seqlens, void *y, float *final_state, opspec_dtype T, opspec_dtype DT,
    opspec_dtype AT, opspec_dtype SKIP, opspec_dtype BIAS, opspec_dtype INDEX, int64_t BATCH, int64_t LENGTH,
    int64_t HEADS, int64_t HEAD_DIM, int64_t GROUPS, int64_t STATE_DIM, int64_t BOUNDS, void *, size_t, void *);
int opspec_ssd_step(void *state, const int64_t *state_strides, const void *x, const int64_t *x_strides, const void *dt,
    const int64_t *dt_strides, const void *A, const void *B, const int64_t *B_strides, const void *C,
    const int64_t *C_strides, const void *D, int D_has_HEAD_DIM, const void *z, const int64_t *z_strides,
    const void *dt_bias, int dt_softplus, const float *dt_limit, const void *slots, int64_t pad_slot, void *y,
    opspec_dtype STATE, opspec_dtype T, opspec_dtype DT, opspec_dtype RATE, opspec_dtype SKIP, opspec_dtype BIAS,
    opspec_dtype INDEX, int64_t SLOTS, int64_t HEADS, int64_t HEAD_DIM, int64_t STATE_DIM, int64_t BATCH,
    int64_t GROUPS, void *, size_t, void *);
int opspec_token_mass(const float *saliency, const float *selection, float epsilon, float *out, int64_t B, int64_t N,
    void *, size_t, void *);
int opspec_token_saliency(const float *entropy, float *out, int64_t B, int64_t N, void *, size_t, void *);
int opspec_weighted_values(const void *probabilities, const void *values, float *aggregates, opspec_dtype P,
    opspec_dtype F, int64_t BATCH, int64_t T, int64_t D, void *, size_t, void *);
