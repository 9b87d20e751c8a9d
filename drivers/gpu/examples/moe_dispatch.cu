// Mixture-of-experts dispatch: one kernel scatters tokens to the ranks that hold their experts,
// and ends when this rank's own tokens have arrived.
//
// Every rank opens a queue to every other, with its outbox as local region 0 and the peer's inbox
// and arrival counters as remote regions 0 and 1. Launch it in blocks of whole warps. The counters
// and the scratch words start at zero; all ranks must finish with a round before any starts the next.

#include "corelane.cuh"

using corelane::Status;
using corelane::u32;
using corelane::u64;

struct Dispatch {
    const corelane::Queue* queues; // [ranks]; this rank's entry is not used
    const u64* tokens;             // [token_count][token_words]
    const u32* experts;            // [token_count][top_k]: the router's choices
    u64* outbox;                   // [token_count * top_k] messages
    u64* inbox;                    // [ranks][token_count * top_k] messages, by sender
    u64* arrivals;                 // [ranks]: ends as 1 + the number of messages from that rank
    u32* sent;                     // [ranks] scratch
    u32* finished_warps;           // scratch
    u32* status;                   // out: a corelane::Status
    u64 timeout_ns;
    u32 rank, ranks, experts_per_rank;
    u32 token_count, token_words, top_k;
};

constexpr u32 outbox_region = 0, inbox_region = 0, arrivals_region = 1;

__device__ inline void report(const Dispatch& job, Status status) {
    if (status != Status::ok) atomicCAS(job.status, 0u, u32(status));
}

// A message is one word, token << 32 | expert, and then the token.
__device__ inline Status send_choice(const Dispatch& job, u32 choice, u32 lane) {
    const u32 token = choice / job.top_k, expert = job.experts[choice];
    const u32 rank = expert / job.experts_per_rank;
    const u64 words = 1 + job.token_words;

    u32 slot = lane == 0 ? atomicAdd(&job.sent[rank], 1u) : 0;
    slot = __shfl_sync(0xffffffff, slot, 0);
    const u64 there = (u64(job.rank) * job.token_count * job.top_k + slot) * words, here = choice * words;

    u64* message = rank == job.rank ? job.inbox + there : job.outbox + here;
    if (lane == 0) message[0] = u64(token) << 32 | expert;
    for (u32 word = lane; word < job.token_words; word += warpSize)
        message[1 + word] = job.tokens[u64(token) * job.token_words + word];
    if (rank == job.rank) return Status::ok;
    return corelane::put_warp(job.queues[rank], {inbox_region, there * 8}, {outbox_region, here * 8}, words * 8);
}

extern "C" __global__ void moe_dispatch(const Dispatch job) {
    const u32 lane = threadIdx.x % warpSize;
    const u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize;
    const u32 warps = gridDim.x * blockDim.x / warpSize;
    for (u32 choice = warp; choice < job.token_count * job.top_k; choice += warps)
        report(job, send_choice(job, choice, lane));

    // The last warp to finish carries on alone, so no block waits for one that is not yet scheduled.
    __threadfence();
    __syncwarp();
    const u32 finished = lane == 0 ? atomicAdd(job.finished_warps, 1u) : 0;
    if (__shfl_sync(0xffffffff, finished, 0) != warps - 1) return;
    __threadfence();
    __syncwarp();

    // An add lands after the queue's earlier puts, so one for each rank announces all its messages.
    for (u32 rank = lane; rank < job.ranks; rank += warpSize) {
        const u64 announced = 1 + u64(job.sent[rank]);
        if (rank == job.rank) job.arrivals[rank] = announced;
        else report(job, corelane::atomic_add(job.queues[rank], {arrivals_region, job.rank * 8ull}, announced));
    }
    for (u32 rank = lane; rank < job.ranks; rank += warpSize) {
        if (rank == job.rank) continue;
        report(job, corelane::flush(job.queues[rank]));
        report(job, corelane::wait_signal(job.queues[rank], &job.arrivals[rank], 1, job.timeout_ns));
    }
}
