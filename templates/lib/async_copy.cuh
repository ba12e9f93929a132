// Copies from global to shared memory that pass by the registers (cp.async). Below sm_80 they finish at once.
//
//   copy_async<16>(&tile[i], &x[j], j < n);   // any number of copies
//   copy_async_commit();                      // form a group
//   copy_async_wait<0>();                     // this thread's copies have landed
//   __syncthreads();                          // and everyone else's

// Copies the first `count` of BYTES bytes and writes zeros over the rest. Both addresses are aligned to BYTES.
template <int BYTES>
__forceinline__ void copy_async_partial(void* shared, const void* global, int count) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "an asynchronous copy moves 4, 8 or 16 bytes");
#if __CUDA_ARCH__ >= 800
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(shared)), "l"(global), "r"(count) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(shared)), "l"(global), "n"(BYTES), "r"(count) : "memory");
  }
#else
  struct alignas(BYTES) Chunk { uint32_t words[BYTES / 4]; };
  *static_cast<Chunk*>(shared) = count == BYTES ? *static_cast<const Chunk*>(global) : Chunk();
  if (count < BYTES) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) static_cast<uint8_t*>(shared)[i] = static_cast<const uint8_t*>(global)[i];
  }
#endif
}

// Copies BYTES bytes. Where `valid` is false it writes zeros and does not read `global`.
template <int BYTES>
__forceinline__ void copy_async(void* shared, const void* global, bool valid = true) {
  copy_async_partial<BYTES>(shared, global, valid ? BYTES : 0);
}

// As copy_async<16>, for data that is read only once: L2 gives it up before other data.
__forceinline__ void copy_async_evict_first(void* shared, const void* global, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :: "r"(shared_address(shared)), "l"(global), "r"(valid ? 16 : 0), "l"(policy) : "memory");
#else
  copy_async<16>(shared, global, valid);
#endif
}

// Closes this thread's copies so far into a group. An empty group counts as one.
__forceinline__ void copy_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING>
__forceinline__ void copy_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Starts to bring an address's line of global memory into L2.
__forceinline__ void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }
