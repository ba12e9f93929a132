#include "mamba2.h"

#include "gpu.h"
#include "opspec.h"

enum { FP8_INPUT = 1 };

/* An exported op takes its arguments, and then either its scratch and stream or a place for the scratch's size. */
#define RUN_AND_WAIT(op, ...)                                        \
  void *scratch = NULL;                                              \
  size_t bytes = 0;                                                  \
  int status = op##_scratch_bytes(__VA_ARGS__, &bytes);              \
  if (!status && bytes) status = gpu_allocate(&scratch, bytes);      \
  if (!status) status = op(__VA_ARGS__, scratch, bytes, NULL);       \
  if (!status) status = gpu_wait();                                  \
  if (scratch) gpu_free(scratch);                                    \
  return status

/* Each NULL says that the array before it is dense. */
#define ARRAYS u, NULL, dt, NULL, A, B, NULL, C, NULL, D, hx, FP8_INPUT, out, OPSPEC_F32

int mamba2_forward_fp8(const float *u, const float *dt, const float *A, const float *B, const float *C, const float *D,
                       float *out, float *hx, int batch, int seqlen, int d_model, int d_state) {
  RUN_AND_WAIT(opspec_selective_scan, ARRAYS, batch, seqlen, d_model, d_state);
}

int mamba2_step_fp8(const float *u, const float *dt, const float *A, const float *B, const float *C, const float *D,
                    float *out, float *hx, int batch, int d_model, int d_state) {
  RUN_AND_WAIT(opspec_selective_step, ARRAYS, batch, d_model, d_state);
}

const char *mamba2_get_version(void) { return opspec_version(); }
