// Times one kind of work between two MPI ranks, and prints a pass of corelane-bench as JSON.
//
// usage: mpirun -n 2 mpi-speed latency|stream|allreduce BYTES SECONDS

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, SAMPLES = 1 << 20 };

static int rank, is_sound = 1;
static size_t words, slots;
static uint64_t *out, *in, sequence;

// Each does one step, checks the sequence number at the start of what arrived, and says how many
// operations that was.

static int latency(void) {
    out[0] = ++sequence;
    if (rank == 0) MPI_Send(out, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, words, MPI_UINT64_T, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD);
    is_sound &= in[0] == sequence;
    return 2;
}

// Small messages have a buffer each. Large ones share one, so that it stays in the cache.
static int stream(void) {
    MPI_Request requests[WINDOW];
    sequence++;
    for (size_t slot = 0; slot < slots; slot++) out[slot * words] = sequence + slot;
    for (size_t index = 0; index < WINDOW; index++) {
        size_t at = (index & (slots - 1)) * words;
        if (rank == 0) MPI_Isend(out + at, words, MPI_UINT64_T, 1, 0, MPI_COMM_WORLD, &requests[index]);
        else MPI_Irecv(in + at, words, MPI_UINT64_T, 0, 0, MPI_COMM_WORLD, &requests[index]);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        return WINDOW;
    }
    MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    for (size_t slot = 0; slot < slots; slot++) is_sound &= in[slot * words] == sequence + slot;
    return WINDOW;
}

static int allreduce(void) {
    out[0] = ++sequence;
    MPI_Allreduce(out, in, words, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    is_sound &= in[0] == 2 * sequence;
    return 1;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (count != 4) {
        fprintf(stderr, "usage: %s latency|stream|allreduce BYTES SECONDS\n", arguments[0]);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    int (*step)(void) = !strcmp(arguments[1], "latency") ? latency : !strcmp(arguments[1], "stream") ? stream : allreduce;
    words = atol(arguments[2]) / 8;
    int is_small = words <= 512;
    slots = step == stream && is_small ? WINDOW : 1;
    out = malloc(8 * words * slots), in = calloc(words * slots, 8);
    for (size_t word = 0; word < words * slots; word++) out[word] = word * 0x9e3779b97f4a7c15;

    // A sample is the mean of a few steps, so that reading the clock does not count.
    static double nanos[SAMPLES];
    int steps = is_small ? 16 : 1, samples = 0;
    double seconds = 0, lengths[] = {atof(arguments[3]) / 5, atof(arguments[3])};
    uint64_t ops = 0;
    for (int pass = 0; pass < 2; pass++) {
        seconds = ops = samples = 0;
        for (int goes_on = 1; goes_on;) {
            for (int sample = 0; sample < steps; sample++) {
                double began = MPI_Wtime();
                int done = 0;
                for (int index = 0; index < steps; index++) done += step();
                double took = MPI_Wtime() - began;
                seconds += took, ops += done, nanos[samples++] = 1e9 * took / done;
            }
            goes_on = seconds < lengths[pass] && samples + steps <= SAMPLES;
            MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
        }
    }

    if (step != stream || rank == 1)
        for (size_t word = 0; word < words * slots; word++) is_sound &= in[word] == out[word] * (step == allreduce ? 2 : 1);
    MPI_Allreduce(MPI_IN_PLACE, &is_sound, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    qsort(nanos, samples, sizeof *nanos, ascending);
    if (rank == 0)
        printf("{\"seconds\":%.9f,\"ops\":%llu,\"percentiles\":[[50.0,%.1f]],\"is_sound\":%s}\n", seconds,
               (unsigned long long)ops, nanos[samples / 2], is_sound ? "true" : "false");
    MPI_Finalize();
}
