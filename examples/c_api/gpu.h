/* Device memory straight from the driver, so that the example needs no CUDA toolkit. Each returns an opspec status. */
#ifndef GPU_H
#define GPU_H

#include <stddef.h>

int gpu_start(void); /* use the first GPU, unless the thread has a context */
int gpu_allocate(void **memory, size_t bytes);
int gpu_free(void *memory);
int gpu_copy(void *to, const void *from, size_t bytes);
int gpu_wait(void); /* for the default stream */

#endif
