// The shipped kernels and one that makes a single call, as a library that runs them on threads.

#include <algorithm>

#include "../../../drivers/gpu/examples/moe_dispatch.cu"
#include "../../../drivers/gpu/kernels/exercise.cu"

struct alignas(16) uint4 {
    u32 words[4];
};
using std::min;
#include "../../../drivers/gpu/kernels/library.cu"

struct Call {
    corelane::Queue queue;
    u64 kind;
    u64 local_region, local_offset, remote_region, remote_offset, len;
    u64 signal_region, signal_offset, value;
    const u64* signal;
    u64 timeout_ns;
    u32* status;
};

static Status make(const Call& call) {
    const corelane::Local from{u32(call.local_region), call.local_offset};
    const corelane::Remote to{u32(call.remote_region), call.remote_offset};
    const corelane::Remote word{u32(call.signal_region), call.signal_offset};
    switch (call.kind) {
    case 0: return corelane::put(call.queue, to, from, call.len);
    case 1: return corelane::atomic_add(call.queue, word, call.value);
    case 2: return corelane::put_signal(call.queue, to, from, call.len, word, call.value);
    case 3: return corelane::flush(call.queue);
    default: return corelane::wait_signal(call.queue, call.signal, call.value, call.timeout_ns);
    }
}

// Thread `i` makes call `i`.
static void calls(const Call* list) {
    const Call& call = list[blockIdx.x * blockDim.x + threadIdx.x];
    *call.status = u32(make(call));
}

#define EXPORT(kernel, Argument)                                                         \
    extern "C" void launch_##kernel(u32 blocks, u32 width, Argument const* argument) { \
        corelane::host::launch(blocks, width, [=] { kernel(*argument); });               \
    }

EXPORT(moe_dispatch, Dispatch)
EXPORT(corelane_produce, Exercise)
EXPORT(corelane_consume, Exercise)
EXPORT(calls, Call*)

extern "C" void launch_copy(u32 blocks, u32 width, const Run* run) {
    for (u32 thread = 0; thread < blocks * width; thread++) copy_share(*run, thread, blocks * width);
}
