// Each MPI rank writes a block into the next rank's memory, and checks the one that it gets.
// MPI only starts the ranks and exchanges their addresses.
//
//     mpicc mpi_ring.c $(pkg-config --cflags --libs corelane) -o mpi_ring
//     mpirun --oversubscribe -n 64 ./mpi_ring

#include <corelane.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 8192, WRITTEN = 1 };

// What a rank tells all the others.
struct card {
    char address[640];
    corelane_key key;
};

static void check(corelane_status status) {
    if (status != CORELANE_OK) {
        fprintf(stderr, "mpi_ring: %s\n", corelane_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv) {
    int level, rank, ranks;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;

    corelane_client *client;
    corelane_options options = {.size = sizeof options, .thread_mode = level};
    check(corelane_attach(&options, &client));
    corelane_lane *lane = corelane_first_lane(client);

    corelane_region *outbox, *inbox;
    size_t bytes = WORDS * sizeof(uint64_t);
    check(corelane_alloc(client, bytes, NULL, &outbox));
    check(corelane_alloc(client, bytes, NULL, &inbox));
    uint64_t *out = corelane_region_data(outbox), *in = corelane_region_data(inbox);
    for (uint64_t word = 0; word < WORDS; word++) out[word] = (uint64_t)rank << 32 | word;

    struct card own = {0}, *cards = calloc(ranks, sizeof own);
    snprintf(own.address, sizeof own.address, "%s", corelane_address(lane));
    check(corelane_region_key(inbox, &own.key));
    MPI_Allgather(&own, sizeof own, MPI_BYTE, cards, sizeof own, MPI_BYTE, MPI_COMM_WORLD);

    corelane_peer *peer;
    check(corelane_peer_at(lane, cards[next].address, &peer));
    corelane_piece whole = {.len = bytes};
    corelane_op write = {
        .size = sizeof write,
        .kind = CORELANE_OP_WRITE,
        .peer = peer,
        .region = outbox,
        .key = &cards[next].key,
        .pieces = &whole,
        .count = 1,
        .flags = CORELANE_NOTIFY,
        .tag = WRITTEN,
    };
    check(corelane_run(lane, &write, NULL));
    check(corelane_recv(lane, NULL, WRITTEN, 0, NULL, 0, NULL));

    int wrong = 0, all_wrong;
    for (uint64_t word = 0; word < WORDS; word++) {
        wrong += in[word] != ((uint64_t)previous << 32 | word);
    }
    MPI_Allreduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%d ranks, thread mode %d, over %s: %d words wrong\n", ranks,
               corelane_thread_mode(lane), corelane_peer_transport(peer), all_wrong);
    }

    free(cards);
    corelane_peer_free(peer);
    check(corelane_region_free(outbox));
    check(corelane_region_free(inbox));
    corelane_detach(client);
    MPI_Finalize();
    return all_wrong != 0;
}
