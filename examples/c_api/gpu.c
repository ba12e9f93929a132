#include "gpu.h"

#include <dlfcn.h>
#include <string.h>

#include "opspec.h"

/* Points `function` at the driver's function of that name, or returns. */
#define LOAD(function, name)                              \
  do {                                                    \
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);      \
    void *symbol = driver ? dlsym(driver, name) : NULL;   \
    if (!symbol) return OPSPEC_NO_DRIVER;                 \
    memcpy(&function, &symbol, sizeof symbol);            \
  } while (0)

static int status_of(int result) { return result ? OPSPEC_DRIVER_ERROR + result : OPSPEC_OK; }

int gpu_start(void) {
  int (*init)(unsigned), (*current)(void **), (*retain)(void **, int), (*use)(void *);
  void *context = NULL;
  LOAD(init, "cuInit");
  LOAD(current, "cuCtxGetCurrent");
  LOAD(retain, "cuDevicePrimaryCtxRetain");
  LOAD(use, "cuCtxSetCurrent");
  int result = init(0);
  if (!result) result = current(&context);
  if (!result && !context) result = retain(&context, 0);
  return status_of(result ? result : use(context));
}

int gpu_allocate(void **memory, size_t bytes) {
  int (*allocate)(void **, size_t);
  LOAD(allocate, "cuMemAlloc_v2");
  return status_of(allocate(memory, bytes));
}

int gpu_free(void *memory) {
  int (*release)(void *);
  LOAD(release, "cuMemFree_v2");
  return status_of(release(memory));
}

int gpu_copy(void *to, const void *from, size_t bytes) {
  int (*copy)(void *, const void *, size_t);
  LOAD(copy, "cuMemcpy");
  return status_of(copy(to, from, bytes));
}

int gpu_wait(void) {
  int (*synchronize)(void *);
  LOAD(synchronize, "cuStreamSynchronize");
  return status_of(synchronize(NULL));
}
