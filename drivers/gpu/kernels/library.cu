// The kernels that the library launches by itself.
//
// library.ptx is compiled from this file; the test that compares them says how to renew it.

#include "corelane.cuh"

using corelane::u32;
using corelane::u64;
using corelane::u8;
using corelane::detail::Atomics;

// One thread.
extern "C" __global__ void corelane_atomic(const Atomics atomics) { corelane::detail::serve(atomics); }

struct Run {
    u8* to;
    const u8* from;
    u64 len;
};

// As many as fit a kernel's 4 KiB of parameters, so that no list needs memory of its own.
struct Runs {
    Run list[170];
};

// Copies a run whose two ends are aligned alike for a `Unit`.
template <typename Unit>
__device__ inline void copy(const Run run, u64 thread, u64 threads) {
    const u64 head = min(run.len, -reinterpret_cast<u64>(run.to) % sizeof(Unit));
    const u64 units = (run.len - head) / sizeof(Unit), tail = head + units * sizeof(Unit);
    if (thread < head) run.to[thread] = run.from[thread];
    if (thread < run.len - tail) run.to[tail + thread] = run.from[tail + thread];
    Unit* to = reinterpret_cast<Unit*>(run.to + head);
    const Unit* from = reinterpret_cast<const Unit*>(run.from + head);
    u64 at = thread;
    // Four loads are in flight before the first store waits for its own.
    for (; at + 3 * threads < units; at += 4 * threads) {
        const Unit a = from[at], b = from[at + threads], c = from[at + 2 * threads], d = from[at + 3 * threads];
        to[at] = a, to[at + threads] = b, to[at + 2 * threads] = c, to[at + 3 * threads] = d;
    }
    for (; at < units; at += threads) to[at] = from[at];
}

// One thread's share of a run, among at least 16.
__device__ inline void copy_share(const Run run, u64 thread, u64 threads) {
    const u64 skew = reinterpret_cast<u64>(run.to) ^ reinterpret_cast<u64>(run.from);
    if (skew % sizeof(uint4) == 0) copy<uint4>(run, thread, threads);
    else if (skew % sizeof(u32) == 0) copy<u32>(run, thread, threads);
    else copy<u8>(run, thread, threads);
}

#ifdef __CUDACC__
// A column of blocks for each run.
extern "C" __global__ void corelane_copy(const __grid_constant__ Runs runs) {
    copy_share(runs.list[blockIdx.x], blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}
#endif
