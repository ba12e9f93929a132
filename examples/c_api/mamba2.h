/* Mamba-2's selective scan and step with FP8 inputs, for callers with a foreign-function interface.
 *
 * Arrays are dense f32 device pointers:
 *   u, dt, out  [batch, seqlen, d_model]     A, D  [d_model]
 *   B, C        [batch, seqlen, d_state]     hx    [batch, d_model, d_state], updated in place
 * The step has no seqlen axis. `u` is rounded to e4m3 as it is read.
 *
 * Both calls wait for the result. They return 0, or a status for opspec_status_text.
 */
#ifndef MAMBA2_H
#define MAMBA2_H

#ifdef __cplusplus
extern "C" {
#endif

int mamba2_forward_fp8(const float *u, const float *dt, const float *A, const float *B, const float *C, const float *D,
                       float *out, float *hx, int batch, int seqlen, int d_model, int d_state);
int mamba2_step_fp8(const float *u, const float *dt, const float *A, const float *B, const float *C, const float *D,
                    float *out, float *hx, int batch, int d_model, int d_state);
const char *mamba2_get_version(void);

#ifdef __cplusplus
}
#endif
#endif
