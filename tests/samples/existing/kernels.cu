#include <mine/numbers.h>

#define N 3  // the names that a file takes for itself are its own
typedef int f32;

namespace mine {

template <class T, int THREADS> __global__ void scale(T* out, const T* x, int n, float factor) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) out[i] = T(float(x[i]) * factor);
}

struct Settings {
  bool on;
  Span span;
  short shape[2];
  float2 pair;
  double* out;
};

// Writes down what it was passed.
static __global__ void report(const __grid_constant__ Settings settings, double wide, unsigned short narrow, float size,
                              Sign sign, __half small, const int* absent, long long big) {
  const double seen[] = {double(settings.on), settings.span.data[0], double(settings.span.length),
                         double(settings.shape[0]), double(settings.shape[1]), settings.pair.x, settings.pair.y, wide,
                         double(narrow), size, double(sign), float(small), double(absent == nullptr), double(big), OFFSET};
  for (int i = 0; i < 15; ++i) settings.out[i] = seen[i];
}

__global__ void hoard(float* out) {
  __shared__ float large[12000];
  large[threadIdx.x] = out[0];
  __syncthreads();
  out[threadIdx.x] = large[threadIdx.x ^ 1];
}

}  // namespace mine

#ifndef __CUDACC_RTC__
int main() { mine::hoard<<<1, 32>>>(nullptr); }
#endif
