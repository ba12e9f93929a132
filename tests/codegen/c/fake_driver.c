/* A driver for one H100 that runs nothing. It hands launches, fills and tensor maps to the test. */
#include <stddef.h>
#include <stdint.h>

void (*on_launch)(const char *symbol, const unsigned *geometry, void *stream, void **parameters);
void (*on_fill)(uint64_t address, size_t step, uint64_t value, size_t size, size_t count);
void (*on_map)(void *map, int type, int rank, void *address, const uint64_t *shape, const uint64_t *strides,
               const uint32_t *box, int swizzle);

int cuInit(void) { return 0; }
int cuGetErrorString(int code, const char **text) { return *text = code == 2 ? "out of memory" : NULL, 0; }
int cuCtxGetCurrent(void **context) { return *context = context, 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetAttribute(int *value, int name) { return *value = name == 16 ? 132 : name == 75 ? 9 : 0, 0; }
int cuThreadExchangeStreamCaptureMode(void) { return 0; }
int cuLibraryLoadData(void) { return 0; }
int cuLibraryGetKernel(const char **kernel, void *library, const char *symbol) { return *kernel = symbol, 0; }
int cuKernelGetFunction(void) { return 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuMemsetD8Async(uint64_t at, unsigned char x, size_t count) { return on_fill(at, 1, x, 1, count), 0; }
int cuMemsetD16Async(uint64_t at, unsigned short x, size_t count) { return on_fill(at, 2, x, 2, count), 0; }
int cuMemsetD32Async(uint64_t at, unsigned x, size_t count) { return on_fill(at, 4, x, 4, count), 0; }
int cuMemsetD2D32Async(uint64_t at, size_t pitch, unsigned x, size_t width, size_t rows) {
  return on_fill(at, pitch, x, 4 * width, rows), 0;
}

int cuTensorMapEncodeTiled(void *map, int type, int rank, void *address, const uint64_t *shape, const uint64_t *strides,
                           const uint32_t *box, const uint32_t *steps, int interleave, int swizzle) {
  return on_map(map, type, rank, address, shape, strides, box, swizzle), 0;
}

int cuLaunchKernel(const char *kernel, unsigned x, unsigned y, unsigned z, unsigned u, unsigned v, unsigned w,
                   unsigned shared, void *stream, void **parameters) {
  const unsigned geometry[] = {x, y, z, u, v, w, shared};
  return on_launch(kernel, geometry, stream, parameters), 0;
}
