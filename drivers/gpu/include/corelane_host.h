// Runs kernels that use corelane.cuh on a CPU, for testing them where there is no GPU.
//
// Each warp is a thread, and its lanes are coroutines that take turns at every warp intrinsic and
// every nap. A block is one warp. Only the intrinsics below exist.

#ifndef CORELANE_HOST_H
#define CORELANE_HOST_H

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline

namespace corelane::host {

struct Index {
    unsigned x;
};

class Warp {
public:
    using Values = std::array<unsigned long long, 32>;

    static inline thread_local Warp* current;

    const unsigned block, blocks, width;
    unsigned lane = 0;

    Warp(unsigned block, unsigned blocks, unsigned width, const std::function<void()>& kernel)
        : block(block), blocks(blocks), width(width), kernel(kernel), live(~0u >> (32 - width)) {}

    void run() {
        current = this;
        for (unsigned id = 0; id < width; id++) {
            Lane& it = lanes[id];
            it.stack.reset(new char[stack_bytes]);
            getcontext(&it.context);
            it.context.uc_stack = {it.stack.get(), 0, stack_bytes};
            it.context.uc_link = &scheduler;
            makecontext(&it.context, run_lane, 0);
        }
        for (unsigned nap_us = 0; live != 0;) {
            bool all_nap = true;
            for (lane = 0; lane < width; lane++) {
                if (!(live >> lane & 1) || (meeting >> lane & 1)) continue;
                napped = false;
                swapcontext(&scheduler, &lanes[lane].context);
                all_nap &= napped;
            }
            nap_us = all_nap ? std::min(2 * nap_us + 20, 1000u) : 0;
            std::this_thread::sleep_for(std::chrono::microseconds(nap_us));
        }
    }

    // Waits for the lanes in `mask`, and returns the value that each brought.
    const Values& meet(unsigned mask, unsigned long long value) {
        mask &= ~0u >> (32 - width);
        Lane& self = lanes[lane];
        self.mask = mask;
        brought[lane] = value;
        meeting |= 1u << lane;
        bool complete = (meeting & mask) == mask;
        for_each(mask, [&](unsigned id) { complete &= lanes[id].mask == mask; });
        if (complete) {
            for_each(mask, [&](unsigned id) { lanes[id].taken = brought; });
            meeting &= ~mask;
        } else {
            yield();
        }
        return self.taken;
    }

    // The lanes that call this within one round of each other.
    unsigned converge() {
        const bool is_first = gathering == 0;
        gathering |= 1u << lane;
        if (width > 1) yield();
        if (is_first) {
            for_each(gathering, [&](unsigned id) { lanes[id].mask = gathering; });
            gathering = 0;
        }
        return lanes[lane].mask;
    }

    void nap() {
        napped = true;
        yield();
    }

    template <typename Visit>
    static void for_each(unsigned mask, Visit visit) {
        for (; mask != 0; mask &= mask - 1) visit(unsigned(__builtin_ctz(mask)));
    }

private:
    static constexpr size_t stack_bytes = 128 << 10;

    struct Lane {
        ucontext_t context;
        std::unique_ptr<char[]> stack;
        unsigned mask;
        Values taken;
    };

    static void run_lane() {
        current->kernel();
        current->live &= ~(1u << current->lane);
    }

    void yield() { swapcontext(&lanes[lane].context, &scheduler); }

    const std::function<void()>& kernel;
    unsigned live, meeting = 0, gathering = 0;
    bool napped = false;
    ucontext_t scheduler;
    std::array<Lane, 32> lanes{};
    Values brought{};
};

// Runs `kernel` as `blocks` blocks of `width` threads (1 to 32), all at once, and waits for them.
inline void launch(unsigned blocks, unsigned width, const std::function<void()>& kernel) {
    std::vector<std::thread> threads;
    for (unsigned block = 0; block < blocks; block++)
        threads.emplace_back([=, &kernel] { std::make_unique<Warp>(block, blocks, width, kernel)->run(); });
    for (std::thread& thread : threads) thread.join();
}

inline Warp& warp() { return *Warp::current; }

template <typename Test>
unsigned lanes_where(unsigned mask, unsigned long long value, Test test) {
    const Warp::Values& values = warp().meet(mask, value);
    unsigned found = 0;
    Warp::for_each(mask, [&](unsigned id) { found |= unsigned(id < warp().width && test(values[id])) << id; });
    return found;
}

} // namespace corelane::host

#define threadIdx (corelane::host::Index{corelane::host::warp().lane})
#define blockIdx (corelane::host::Index{corelane::host::warp().block})
#define blockDim (corelane::host::Index{corelane::host::warp().width})
#define gridDim (corelane::host::Index{corelane::host::warp().blocks})
#define warpSize (int(corelane::host::warp().width))

inline unsigned __activemask() { return corelane::host::warp().converge(); }
inline void __syncwarp(unsigned mask = ~0u) { corelane::host::warp().meet(mask, 0); }
inline void __nanosleep(unsigned) { corelane::host::warp().nap(); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }
inline int __clz(int value) { return value == 0 ? 32 : __builtin_clz(unsigned(value)); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return corelane::host::lanes_where(mask, vote != 0, [](auto theirs) { return theirs != 0; });
}
inline unsigned __match_any_sync(unsigned mask, unsigned long long value) {
    return corelane::host::lanes_where(mask, value, [=](auto theirs) { return theirs == value; });
}
template <typename T>
T __shfl_sync(unsigned mask, T value, int from) {
    static_assert(T(1) / 2 == 0, "only integers can be shuffled on the host");
    return T(corelane::host::warp().meet(mask, value)[from]);
}

template <typename T>
T atomicAdd(T* at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
template <typename T>
T atomicSub(T* at, T value) { return __atomic_fetch_sub(at, value, __ATOMIC_RELAXED); }
template <typename T>
T atomicExch(T* at, T value) { return __atomic_exchange_n(at, value, __ATOMIC_RELAXED); }
template <typename T>
T atomicCAS(T* at, T expected, T value) {
    __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

// What corelane.cuh writes in PTX for a GPU.
namespace corelane::detail {

template <typename T>
T load(const T* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
template <typename T>
void store(T* at, T value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
inline void store_pair(unsigned long long* at, unsigned long long first, unsigned long long second) {
    store(at, first);
    store(at + 1, second);
}
inline void fence_gpu() { __atomic_thread_fence(__ATOMIC_ACQ_REL); }
// A real NIC's doorbell register is write-combining memory.
inline void fence_system() {
#if defined(__x86_64__)
    asm volatile("mfence" ::: "memory");
#elif defined(__aarch64__)
    asm volatile("dsb sy" ::: "memory");
#else
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}
inline void fence_sequential() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline unsigned long long now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
inline unsigned lane() { return host::warp().lane; }
inline unsigned big_endian(unsigned value) { return __builtin_bswap32(value); }

} // namespace corelane::detail

#endif
