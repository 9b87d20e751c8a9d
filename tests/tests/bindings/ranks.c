// An MPI program that knows nothing of Corelane. Its argument names a case.

#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define HOLDS(claim) \
    if (!(claim)) fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #claim), MPI_Abort(WORLD, 1)

static int rank, size, next, previous;
enum { MOST = 300000 };
static int out[MOST], in[MOST];

static int word(int from, int count, int index) { return from * 1000003 + count * 31 + index; }

static void ring(int count) {
    MPI_Status status;
    int arrived;
    for (int index = 0; index < count; index++) out[index] = word(rank, count, index);
    MPI_Sendrecv(out, count, MPI_INT, next, count, in, MOST, MPI_INT, MPI_ANY_SOURCE, count, WORLD, &status);
    MPI_Get_count(&status, MPI_INT, &arrived);
    HOLDS(arrived == count && status.MPI_SOURCE == previous);
    for (int index = 0; index < count; index++) HOLDS(in[index] == word(previous, count, index));
}

static void probes_and_failures(int count) {
    MPI_Request sends[3], receive;
    MPI_Message message;
    MPI_Status status;
    int found;
    for (int tag = 0; tag < 3; tag++) MPI_Isend(out + tag, count, MPI_INT, next, tag, WORLD, &sends[tag]);
    MPI_Probe(MPI_ANY_SOURCE, 1, WORLD, &status);
    MPI_Get_count(&status, MPI_INT, &found);
    HOLDS(found == count && status.MPI_SOURCE == previous);
    MPI_Mprobe(previous, MPI_ANY_TAG, WORLD, &message, &status);
    HOLDS(status.MPI_TAG == 0);
    MPI_Recv(in, count, MPI_INT, previous, MPI_ANY_TAG, WORLD, &status);
    HOLDS(status.MPI_TAG == 1 && in[count - 1] == word(previous, MOST, count));
    MPI_Mrecv(in, count, MPI_INT, &message, &status);
    HOLDS(in[count - 1] == word(previous, MOST, count - 1));

    in[count - 1] = -1;
    MPI_Error_class(MPI_Recv(in, count - 1, MPI_INT, previous, 2, WORLD, &status), &found);
    HOLDS(found == MPI_ERR_TRUNCATE && in[count - 1] == -1);
    HOLDS(MPI_Waitall(3, sends, MPI_STATUSES_IGNORE) == MPI_SUCCESS);

    MPI_Irecv(in, count, MPI_INT, previous, 3, WORLD, &receive);
    MPI_Cancel(&receive);
    MPI_Wait(&receive, &status);
    MPI_Test_cancelled(&status, &found);
    HOLDS(found);
    MPI_Barrier(WORLD);
}

// Receives match in the order of their posts, whether or not neighbours are alike, and a probe sees
// only what none of them takes.
static void in_order(void) {
    int tags[] = {MPI_ANY_TAG, 5, 5, MPI_ANY_TAG, MPI_ANY_TAG, 5, 5}, found;
    enum { COUNT = sizeof tags / sizeof *tags };
    MPI_Request receives[COUNT];
    for (int index = 0; index < COUNT; index++) MPI_Irecv(in + index, 1, MPI_INT, previous, tags[index], WORLD, &receives[index]);
    for (int index = 0; index < COUNT; index++) MPI_Send(&index, 1, MPI_INT, next, 5, WORLD);
    MPI_Send(out, 1, MPI_INT, next, 6, WORLD);
    MPI_Status status;
    MPI_Probe(previous, MPI_ANY_TAG, WORLD, &status);
    HOLDS(status.MPI_TAG == 6);
    MPI_Recv(&found, 1, MPI_INT, previous, 6, WORLD, MPI_STATUS_IGNORE);
    MPI_Waitall(COUNT, receives, MPI_STATUSES_IGNORE);
    for (int index = 0; index < COUNT; index++) HOLDS(in[index] == index);
}

// Three times what a Corelane client keeps by default, and the last message is wanted first.
static void out_of_order(void) {
    enum { COUNT = 400, WORDS = 2048 };
    MPI_Request sends[COUNT + 1];
    for (int index = 0; index <= COUNT; index++)
        MPI_Isend(out + index, WORDS, MPI_INT, next, index == COUNT, WORLD, &sends[index]);
    HOLDS(MPI_Recv(in, WORDS, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    for (int index = 0; index < COUNT; index++) {
        MPI_Recv(in, WORDS, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        HOLDS(in[0] == word(previous, MOST, index));
    }
    MPI_Waitall(COUNT + 1, sends, MPI_STATUSES_IGNORE);
}

static void all(void) {
    int counts[] = {0, 1, 4080, 4081, 4096, 4097, MOST}, sum;
    for (size_t index = 0; index < sizeof counts / sizeof *counts; index++) ring(counts[index]);
    MPI_Barrier(WORLD);
    probes_and_failures(2);
    probes_and_failures(100000);
    out_of_order();
    for (int round = 0; round < 20; round++) in_order();
    MPI_Request request;
    MPI_Issend(&rank, 1, MPI_INT, rank, 9, WORLD, &request);
    MPI_Recv(&sum, 1, MPI_INT, rank, 9, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    HOLDS(sum == size * (size - 1) / 2);
}

static void await_file(const char *name) {
    while (access(name, F_OK)) usleep(1000);
}

static void make_file(const char *name) { fclose(fopen(name, "w")); }

// Rank 0 makes no MPI call between its burst and the news that all of it has arrived.
static void burst_and_leave(void) {
    ring(1);
    for (int index = 0; index < 200; index++)
        if (rank == 0) MPI_Send(&index, 1, MPI_INT, 1, 0, WORLD);
        else MPI_Recv(in, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    rank == 0 ? await_file("arrived") : make_file("arrived");
}

// The links stay up until the test has looked at them.
static void ring_and_stay(void) {
    ring(1);
    printf("done\n");
    fflush(stdout);
    await_file("seen");
}

int main(int count, char **arguments) {
    int provided;
    MPI_Init_thread(&count, &arguments, getenv("THREADS") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    if (!strcmp(arguments[1], "all")) all();
    else if (!strcmp(arguments[1], "burst")) burst_and_leave();
    else ring_and_stay();
    MPI_Finalize();
    if (rank == 0) printf("%d ranks agree\n", size);
}
