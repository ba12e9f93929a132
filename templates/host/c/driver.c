/* The driver, loaded on first use. A kernel is loaded once for all contexts, and never unloaded. */
#ifndef OPSPEC_DRIVER
#define OPSPEC_DRIVER "libcuda.so.1"
#endif

#define CU(step) do { const int result_ = driver.step; if (result_) return OPSPEC_DRIVER_ERROR + result_; } while (0)

enum { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MAX_DYNAMIC_SHARED = 8, RELAXED_CAPTURE = 2 };

enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

/* A CUlaunchAttribute; and a CUlaunchConfig, followed by the room for its attributes. */
typedef struct { uint64_t id; unsigned values[16]; } launch_attribute;
typedef struct {
  unsigned geometry[7]; /* grid, block and shared bytes */
  void *stream;
  launch_attribute *attributes;
  unsigned attribute_count;
  launch_attribute room[3];
} launch_config;

static struct {
  int (*init)(unsigned);
  int (*error_text)(int, const char **);
  int (*current_context)(void **);
  int (*set_context)(void *);
  int (*primary_context)(void **, int);
  int (*current_device)(int *);
  int (*attribute)(int *, int, int);
  int (*exchange_capture_mode)(int *);
  int (*load_library)(void **, const void *, void *, void *, unsigned, void *, void *, unsigned);
  int (*library_kernel)(void **, void *, const char *);
  int (*kernel_function)(void **, void *);
  int (*set_attribute)(int, int, void *, int);
  int (*fill8)(uint64_t, unsigned char, size_t, void *);
  int (*fill16)(uint64_t, unsigned short, size_t, void *);
  int (*fill32)(uint64_t, unsigned, size_t, void *);
  int (*fill32_2d)(uint64_t, size_t, unsigned, size_t, size_t, void *);
  int (*encode_map)(void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,
                    int, int, int, int);
  int (*launch)(const launch_config *, void *, void **, void **);
  int (*version)(int *);
  int (*active_blocks)(int *, void *, int, size_t);
  int (*active_clusters)(int *, void *, const launch_config *);
} driver;

static int driver_status;
static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static struct { void *kernel; uint64_t prepared_devices; } loaded[sizeof IMAGES / sizeof *IMAGES];

static void open_driver(void) {
  const struct { void *field; const char *name; } wanted[] = {
      {&driver.init, "cuInit"},
      {&driver.error_text, "cuGetErrorString"},
      {&driver.current_context, "cuCtxGetCurrent"},
      {&driver.set_context, "cuCtxSetCurrent"},
      {&driver.primary_context, "cuDevicePrimaryCtxRetain"},
      {&driver.current_device, "cuCtxGetDevice"},
      {&driver.attribute, "cuDeviceGetAttribute"},
      {&driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode"},
      {&driver.load_library, "cuLibraryLoadData"},
      {&driver.library_kernel, "cuLibraryGetKernel"},
      {&driver.kernel_function, "cuKernelGetFunction"},
      {&driver.set_attribute, "cuKernelSetAttribute"},
      {&driver.fill8, "cuMemsetD8Async"},
      {&driver.fill16, "cuMemsetD16Async"},
      {&driver.fill32, "cuMemsetD32Async"},
      {&driver.fill32_2d, "cuMemsetD2D32Async"},
      {&driver.encode_map, "cuTensorMapEncodeTiled"},
      {&driver.launch, "cuLaunchKernelEx"},
      {&driver.version, "cuDriverGetVersion"},
      {&driver.active_blocks, "cuOccupancyMaxActiveBlocksPerMultiprocessor"},
      {&driver.active_clusters, "cuOccupancyMaxActiveClusters"},
  };
  void *library = dlopen(OPSPEC_DRIVER, RTLD_NOW);
  driver_status = OPSPEC_NO_DRIVER;
  for (size_t i = 0; i < sizeof wanted / sizeof *wanted; ++i) {
    void *symbol = library ? dlsym(library, wanted[i].name) : NULL;
    if (!symbol) return;
    memcpy(wanted[i].field, &symbol, sizeof symbol); /* ISO C has no cast from data to function pointers */
  }
  const int result = driver.init(0);
  driver_status = result ? OPSPEC_DRIVER_ERROR + result : OPSPEC_OK;
}

static int find_device(call *c) {
  void *context;
  int count, major, minor, *device = &c->device;
  pthread_once(&driver_once, open_driver);
  TRY(driver_status);
  CU(current_context(&context));
  if (!context) {
    CU(primary_context(&context, 0));
    CU(set_context(context));
  }
  CU(current_device(device));
  CU(attribute(&count, MULTIPROCESSORS, *device));
  CU(attribute(&major, CAPABILITY_MAJOR, *device));
  CU(attribute(&minor, CAPABILITY_MINOR, *device));
  assign(c, SM_COUNT_SLOT, count);
  assign(c, ARCH_SLOT, 10 * major + minor);
  return OPSPEC_OK;
}

static int prepare_kernel(int index, int device) {
  void *library, *function;
  if (!loaded[index].kernel) {
    CU(load_library(&library, IMAGES[index].cubin, NULL, NULL, 0, NULL, NULL, 0));
    CU(library_kernel(&loaded[index].kernel, library, IMAGES[index].symbol));
  }
  CU(kernel_function(&function, loaded[index].kernel)); /* the driver would otherwise put off loading until the launch */
  if (IMAGES[index].shared_limit) {
    CU(set_attribute(MAX_DYNAMIC_SHARED, IMAGES[index].shared_limit, loaded[index].kernel, device));
  }
  return OPSPEC_OK;
}

static int find_kernel(int index, int device, void **kernel) {
  const uint64_t bit = device < 64 ? (uint64_t)1 << device : 0;
  int status = OPSPEC_OK, mode = RELAXED_CAPTURE; /* the first call may be inside a graph capture */
  pthread_mutex_lock(&loading);
  if (!(loaded[index].prepared_devices & bit)) {
    driver.exchange_capture_mode(&mode);
    status = prepare_kernel(index, device);
    driver.exchange_capture_mode(&mode);
    if (!status) loaded[index].prepared_devices |= bit;
  }
  *kernel = loaded[index].kernel;
  pthread_mutex_unlock(&loading);
  return status;
}

static void configure(launch_config *config, const int *cluster, int is_cooperative, int is_dependent, void *stream) {
  const launch_attribute all[] = {
      {CLUSTER_DIMENSION, {(unsigned)cluster[0], (unsigned)cluster[1], (unsigned)cluster[2]}},
      {COOPERATIVE, {1}},
      {PROGRAMMATIC_STREAM_SERIALIZATION, {1}},
  };
  const int is_wanted[] = {cluster[0] * cluster[1] * cluster[2] > 1, is_cooperative, is_dependent};
  config->stream = stream, config->attributes = config->room, config->attribute_count = 0;
  for (int i = 0; i < 3; ++i) {
    if (is_wanted[i]) config->room[config->attribute_count++] = all[i];
  }
}

/* How many blocks the whole GPU runs at once. The configuration's grid is one cluster. */
static int resident_blocks(const call *c, int image, launch_config *config, int *count) {
  const unsigned *sizes = config->geometry;
  const int cluster[] = {(int)sizes[0], (int)sizes[1], (int)sizes[2]}, blocks = cluster[0] * cluster[1] * cluster[2];
  void *kernel, *function;
  configure(config, cluster, 0, 0, NULL);
  TRY(find_kernel(image, c->device, &kernel));
  CU(kernel_function(&function, kernel));
  if (blocks > 1) CU(active_clusters(count, function, config));
  else CU(active_blocks(count, function, (int)(sizes[3] * sizes[4] * sizes[5]), sizes[6]));
  *count *= blocks > 1 ? blocks : (int)c->slots[SM_COUNT_SLOT];
  return OPSPEC_OK;
}

static int encode_map(const call *c, const layout *l, const int *tile, int swizzle, unsigned char *packed) {
  enum { NO_INTERLEAVE = 0, PROMOTE_128_BYTES = 2, ZERO_FILL = 0 };
  static const uint32_t steps[5] = {1, 1, 1, 1, 1};
  uint64_t shape[5] = {0}, strides[6] = {0}, span = (uint64_t)l->itemsize;
  uint32_t box[5] = {0};
  int version;
  for (int axis = 0, inward = l->rank - 1; axis < l->rank; ++axis, --inward) { /* the driver's go innermost first */
    shape[axis] = (uint64_t)l->shape[inward], strides[axis] = (uint64_t)l->strides[inward], box[axis] = (uint32_t)tile[inward];
    span += (shape[axis] - 1) * strides[axis];
  }
  CU(encode_map(packed, (int)l->itemsize / 2, (uint32_t)l->rank, (void *)(intptr_t)l->address, shape, strides + 1, box, steps,
                NO_INTERLEAVE, swizzle == 128 ? 3 : swizzle / 32, PROMOTE_128_BYTES, ZERO_FILL));
  CU(version(&version));
  /* Drivers up to CUDA 13.1 can set bit 85 for a tensor that spans under 128 KiB, and Blackwell then reads past it. */
  if (c->slots[ARCH_SLOT] >= 100 && version <= 13010 && span < 128 * 1024) packed[85 / 8] &= (unsigned char)~(1 << 85 % 8);
  return OPSPEC_OK;
}

static int fill(uint64_t address, size_t count, int size, uint64_t pattern, void *stream) {
  if (!count) return OPSPEC_OK;
  if (!memcmp(&pattern, (const char *)&pattern + 1, (size_t)size - 1)) { /* its bytes are all the same */
    CU(fill8(address, (unsigned char)pattern, count * (size_t)size, stream));
  } else if (size == 2) {
    CU(fill16(address, (unsigned short)pattern, count, stream));
  } else if (size == 4) {
    CU(fill32(address, (unsigned)pattern, count, stream));
  } else {
    CU(fill32_2d(address, 8, (unsigned)pattern, 1, count, stream));
    CU(fill32_2d(address + 4, 8, (unsigned)(pattern >> 32), 1, count, stream));
  }
  return OPSPEC_OK;
}
