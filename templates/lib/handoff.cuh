// Handing data in global memory from one block to another within a kernel.

// Whoever sees the sum with load_acquire also sees what this thread wrote, or synchronised with, before it.
__forceinline__ void add_release(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" :: "l"(counter), "r"(amount) : "memory");
}

__forceinline__ uint32_t load_acquire(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Read what was handed over through this pointer. Arrays are __restrict__, so the compiler may otherwise take the data for
// constant, and load it before the wait.
template <class Element> __forceinline__ Element* after_acquire(Element* data) {
  asm volatile("" : "+l"(data) :: "memory");
  return data;
}

// Comes between ordinary writes to global memory and TMA's reads of it (sm_90).
__forceinline__ void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
