// Programmatic dependent launch, for a Kernel with pdl=True. Before sm_90 both calls do nothing.
//
//   prefetch_l2(...);            // addresses and prefetches only: the kernel before this one may still be running
//   pdl_wait();                  // in every thread, before its first load or store
//   pdl_launch_dependents();     // the next kernel may now get this far
//
// In this order at most two kernels overlap, which is what other libraries' kernels expect.

// Waits until the kernel before this one in the stream has ended, and its writes can be seen.
__forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it asks to, once every block has called this or ended.
__forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
