{% include "lib/handoff.cuh" %}
// A stream-K split for jobs whose steps are sequential. It evens out a grid whose blocks each hold an SM for a whole
// job, so that its last wave is as full as the rest.
//
// One wave's worth of jobs is cut in two work items, each job a little later than the one before, so SMs come free at
// an even pace. The jobs left over take the earliest. Then come the second halves, longest first, and all end together.
//
// Blocks draw their work items from a counter, so a second half only ever waits for a block that is already running.
struct StreamKItem {
  uint32_t job, first, end;  // its steps of the job
  uint32_t* semaphore;       // counts the warps that have left their state for the second half; null for a whole job
  bool second;

  // The whole block calls it. `counters` starts as 1 + `cuts` zeros, and the grid has `jobs + cuts` blocks.
  __forceinline__ StreamKItem(uint32_t* counters, uint32_t jobs, uint32_t cuts, uint32_t steps, uint32_t& mailbox) {
    if (threadIdx.x == 0) mailbox = atomicAdd(counters, 1u);
    __syncthreads();
    const uint32_t ticket = __shfl_sync(~0u, mailbox, 0);
    const uint32_t first_cut = (jobs / cuts - 1) * cuts;  // earlier waves stay in step, and share their loads in L2
    second = ticket >= jobs;
    job = second ? ticket - jobs + first_cut : ticket;
    const uint32_t cut = job - first_cut, place = steps / cuts * cut + steps % cuts * cut / cuts;
    semaphore = cut < cuts ? counters + 1 + cut : nullptr;
    first = second ? place : 0;
    end = semaphore && !second ? place : steps;
  }

  // Each of the `warps` warps that hold state calls these: to load the state, and after it stores it.
  __forceinline__ const float* acquire(uint32_t warps, const float* state) const {
    if (second) while (load_acquire(semaphore) < warps) {}
    return after_acquire(state);
  }
  __forceinline__ void release() const {
    __syncwarp();
    if (semaphore && !second && threadIdx.x % 32 == 0) add_release(semaphore, 1u);
  }
};
