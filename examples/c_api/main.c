/* Scan a prompt, take one more step, and compare both with the recurrence on the CPU. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu.h"
#include "mamba2.h"
#include "opspec.h"

enum { PROMPT = 100, TOKENS = PROMPT + 1, D_MODEL = 48, D_STATE = 16 };

static float u[TOKENS][D_MODEL], dt[TOKENS][D_MODEL], B[TOKENS][D_STATE], C[TOKENS][D_STATE], A[D_MODEL], D[D_MODEL];
static float out[TOKENS][D_MODEL], hx[D_MODEL][D_STATE];

static void check(int status) {
  if (!status) return;
  fprintf(stderr, "error %d: %s\n", status, opspec_status_text(status));
  exit(1);
}

static float *upload(const void *values, size_t bytes) {
  void *memory;
  check(gpu_allocate(&memory, bytes));
  check(gpu_copy(memory, values, bytes));
  return memory;
}

static float uniform(void) { return 2.0f * (float)rand() / (float)RAND_MAX - 1.0f; }

/* For values within 448: four significant bits, and no step finer than 2^-9. */
static double to_e4m3(double x) {
  int exponent;
  frexp(x, &exponent);
  const double step = ldexp(1.0, exponent < -5 ? -9 : exponent - 4);
  return nearbyint(x / step) * step;
}

static double largest_error(void) {
  double largest = 0;
  for (int d = 0; d < D_MODEL; ++d) {
    double h[D_STATE] = {0};
    for (int t = 0; t < TOKENS; ++t) {
      const double x = to_e4m3(u[t][d]), step = log1p(exp(dt[t][d]));
      double y = D[d] * x;
      for (int n = 0; n < D_STATE; ++n) {
        h[n] = exp(step * A[d]) * h[n] + step * x * B[t][n];
        y += C[t][n] * h[n];
      }
      if (isnan(out[t][d])) return NAN;
      largest = fmax(largest, fabs(out[t][d] - y));
    }
  }
  return largest;
}

int main(void) {
  for (int d = 0; d < D_MODEL; ++d) A[d] = uniform() - 1.5f, D[d] = uniform();
  for (int t = 0; t < TOKENS; ++t) {
    for (int d = 0; d < D_MODEL; ++d) u[t][d] = uniform(), dt[t][d] = uniform();
    for (int n = 0; n < D_STATE; ++n) B[t][n] = uniform(), C[t][n] = uniform();
  }
  printf("mamba2 %s\n", mamba2_get_version());

  check(gpu_start());
  float *du = upload(u, sizeof u), *ddt = upload(dt, sizeof dt), *dA = upload(A, sizeof A), *dB = upload(B, sizeof B);
  float *dC = upload(C, sizeof C), *dD = upload(D, sizeof D), *dout = upload(out, sizeof out), *dhx = upload(hx, sizeof hx);
  const int channels = PROMPT * D_MODEL, states = PROMPT * D_STATE; /* where the last token starts */
  check(mamba2_forward_fp8(du, ddt, dA, dB, dC, dD, dout, dhx, 1, PROMPT, D_MODEL, D_STATE));
  check(mamba2_step_fp8(du + channels, ddt + channels, dA, dB + states, dC + states, dD, dout + channels, dhx, 1, D_MODEL,
                        D_STATE));
  check(gpu_copy(out, dout, sizeof out));

  const double error = largest_error();
  printf("largest difference from the CPU over %d tokens: %.2g\n", TOKENS, error);
  return error < 1e-4 ? 0 : 1;
}
