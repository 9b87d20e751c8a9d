// The kernels of the self-test and the benchmark: producers put numbered records to a peer and
// signal them, and consumers check each record as soon as its signal allows.
//
// exercise.ptx is compiled from this file; the test that compares them says how to renew it.

#include "corelane.cuh"

using corelane::Status;
using corelane::u32;
using corelane::u64;

struct Exercise {
    corelane::Queue queue; // Local region 0 is `records`; remote 0 and 1 are the peer's and its signals.
    u64* records;          // [parties][rounds][words]
    const u64* signals;    // [parties]: how many of a producer's records have landed
    u32* outcome;          // The first Status that was not ok, and then a count of wrong words.
    u64 seed;
    u64 timeout_ns;
    u32 rounds;
    u32 words;
    u32 signal_every; // Divides `rounds`.
    u32 per_warp;     // Whether a party is a warp, and not a thread.
};

struct Party {
    u32 id, lane, lanes;
};

__device__ inline Party party_of(const Exercise& job) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, lanes = job.per_warp ? warpSize : 1;
    return {thread / lanes, thread % lanes, lanes};
}

__device__ inline u64 pattern(const Exercise& job, u64 word) { return (job.seed + word) * 0x9e3779b97f4a7c15ull; }

__device__ inline Status produce(const Exercise& job, const Party party) {
    const corelane::Remote signal{1, party.id * 8ull};
    for (u32 round = 0; round < job.rounds; round++) {
        const u64 first = (u64(party.id) * job.rounds + round) * job.words, len = job.words * 8ull;
        for (u64 word = first + party.lane; word < first + job.words; word += party.lanes)
            job.records[word] = pattern(job, word);
        const corelane::Remote to{0, first * 8};
        const corelane::Local from{0, first * 8};
        // Parties signal in both ways, so that bursts mix every kind of request.
        const bool signals = (round + 1) % job.signal_every == 0, apart = (party.id + round) % 3 == 0;
        Status status;
        if (signals && !apart) {
            status = job.per_warp ? corelane::put_signal_warp(job.queue, to, from, len, signal, job.signal_every)
                                  : corelane::put_signal(job.queue, to, from, len, signal, job.signal_every);
        } else {
            status = job.per_warp ? corelane::put_warp(job.queue, to, from, len) : corelane::put(job.queue, to, from, len);
            if (signals && status == Status::ok)
                status = job.per_warp ? corelane::atomic_add_warp(job.queue, signal, job.signal_every)
                                      : corelane::atomic_add(job.queue, signal, job.signal_every);
        }
        if (status != Status::ok) return status;
    }
    return job.per_warp ? corelane::flush_warp(job.queue) : corelane::flush(job.queue);
}

__device__ inline Status consume(const Exercise& job, const Party party) {
    const u64* signal = job.signals + party.id;
    for (u32 round = 0; round < job.rounds; round += job.signal_every) {
        const u32 landed = round + job.signal_every;
        const Status status = job.per_warp ? corelane::wait_signal_warp(job.queue, signal, landed, job.timeout_ns)
                                           : corelane::wait_signal(job.queue, signal, landed, job.timeout_ns);
        if (status != Status::ok) return status;
        const u64 first = (u64(party.id) * job.rounds + round) * job.words;
        for (u64 word = first + party.lane; word < first + u64(job.signal_every) * job.words; word += party.lanes)
            if (job.records[word] != pattern(job, word)) atomicAdd(job.outcome + 1, 1u);
    }
    return Status::ok;
}

extern "C" __global__ void corelane_produce(const Exercise job) {
    const Status status = produce(job, party_of(job));
    if (status != Status::ok) atomicCAS(job.outcome, 0u, u32(status));
}

extern "C" __global__ void corelane_consume(const Exercise job) {
    const Status status = consume(job, party_of(job));
    if (status != Status::ok) atomicCAS(job.outcome, 0u, u32(status));
}
