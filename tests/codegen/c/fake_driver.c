/* A driver for one GPU that runs nothing. It hands launches, fills and tensor maps to the test. */
#include <stddef.h>
#include <stdint.h>

int (*on_launch)(void *config, const char *symbol, void *parameters);
int (*on_fill)(const char *function, uint64_t address, size_t pitch, uint64_t value, size_t count, void *stream);
int (*on_map)(void *, int, int, void *, void *, void *, void *, void *, int, int, int, int);
int major = 9;

int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuGetErrorString(int code, const char **text) { return *text = code == 2 ? "out of memory" : NULL, 0; }
int cuCtxGetCurrent(void **context) { return *context = context, 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetAttribute(int *value, int name) { return *value = name == 16 ? 132 : name == 75 ? major : 0, 0; }
int cuThreadExchangeStreamCaptureMode(void) { return 0; }
int cuLibraryLoadData(void) { return 0; }
int cuLibraryGetKernel(const char **kernel, void *library, const char *symbol) { return *kernel = symbol, 0; }
int cuKernelGetFunction(void) { return 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count) { return *count = 2, 0; }
int cuOccupancyMaxActiveClusters(int *count) { return *count = 60, 0; }
int cuMemsetD8Async(uint64_t at, unsigned char x, size_t n, void *stream) { return on_fill(__func__, at, 0, x, n, stream); }
int cuMemsetD16Async(uint64_t at, unsigned short x, size_t n, void *stream) { return on_fill(__func__, at, 0, x, n, stream); }
int cuMemsetD32Async(uint64_t at, unsigned x, size_t n, void *stream) { return on_fill(__func__, at, 0, x, n, stream); }
int cuMemsetD2D32Async(uint64_t at, size_t pitch, unsigned x, size_t width, size_t rows, void *stream) {
  return on_fill(__func__, at, pitch * width, x, rows, stream);
}

int cuTensorMapEncodeTiled(void *map, int type, int rank, void *address, void *shape, void *strides, void *box, void *steps,
                           int interleave, int swizzle, int promotion, int fill) {
  return on_map(map, type, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill);
}

int cuLaunchKernelEx(void *config, const char *kernel, void **parameters) { return on_launch(config, kernel, parameters); }
