// Cases for the C library, each named on the command line by c.rs.

#define _GNU_SOURCE
#include <corelane.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define HOLDS(condition)                                                                  \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #condition,        \
                    corelane_last_error());                                               \
            _exit(1);                                                                     \
        }                                                                                 \
    } while (0)
#define OK(call) HOLDS((call) == CORELANE_OK)
#define FAILS(call, status, words) \
    HOLDS((call) == CORELANE_##status && strstr(corelane_last_error(), words))
#define OP(...) (&(corelane_op){.size = sizeof(corelane_op), __VA_ARGS__})
#define OPTIONS(...) (&(corelane_options){.size = sizeof(corelane_options), __VA_ARGS__})

static const uint64_t MINUTE = 60000000000;

static corelane_client *a, *b;
static corelane_lane *at_a, *at_b;
static corelane_peer *to_b;

static void pair(int thread_mode) {
    OK(corelane_attach(OPTIONS(.name = "a", .thread_mode = thread_mode), &a));
    OK(corelane_attach(OPTIONS(.name = "b", .thread_mode = CORELANE_THREAD_MULTI), &b));
    at_a = corelane_first_lane(a);
    at_b = corelane_first_lane(b);
    OK(corelane_peer_at(at_a, corelane_address(at_b), &to_b));
}

static corelane_completion next(corelane_lane *lane) {
    corelane_completion done;
    size_t count;
    OK(corelane_wait(lane, MINUTE, &done, 1, &count));
    HOLDS(count == 1);
    return done;
}

static void messages(void) {
    pair(CORELANE_THREAD_SINGLE);
    static char text[CORELANE_MAX_IN_PLACE];
    corelane_completion done;
    HOLDS(corelane_peer_transport(to_b) == NULL);
    FAILS(corelane_try_recv(at_b, NULL, 0, CORELANE_ANY_TAG, text, sizeof text, &done), WOULD_BLOCK, "");
    OK(corelane_send(at_a, to_b, 0x11, "first", 6));
    OK(corelane_try_send(at_a, to_b, 0x22, "second", 7));
    HOLDS(strcmp(corelane_peer_transport(to_b), "shm") == 0);

    FAILS(corelane_recv(at_b, NULL, 0x20, 0xf, text, 3, &done), TRUNCATED, "");
    HOLDS(done.len == 7 && done.status == CORELANE_TRUNCATED && done.error);
    OK(corelane_recv(at_b, done.peer, 0x20, 0xf, text, done.len, &done));
    HOLDS(done.tag == 0x22 && strcmp(text, "second") == 0 && !done.error);
    corelane_peer *sender = corelane_peer_clone(done.peer);
    OK(corelane_try_recv(at_b, NULL, 0x11, 0, text, sizeof text, &done));
    HOLDS(done.len == 6 && strcmp(text, "first") == 0);
    HOLDS(corelane_peer_equal(sender, done.peer) && !corelane_peer_equal(sender, to_b));
    HOLDS(strcmp(corelane_peer_address(sender), "a") == 0);

    corelane_detach(a);
    FAILS(corelane_recv(at_b, sender, 0, 0, NULL, 0, NULL), PEER_LOST, "");
}

static void *receive_large(void *region) {
    corelane_completion done;
    OK(corelane_run(at_b, OP(.kind = CORELANE_OP_RECV, .region = region, .offset = 8, .len = 1 << 20), &done));
    HOLDS(done.len == 1 << 20);
    return NULL;
}

static void regions(void) {
    pair(CORELANE_THREAD_SINGLE);
    static uint64_t words[1 << 17];
    for (size_t index = 0; index < 1 << 17; index++) words[index] = index * 3;
    corelane_region *own, *theirs;
    corelane_key key;
    corelane_completion done;
    OK(corelane_register(a, words, sizeof words, NULL, &own));
    corelane_region_options no_reads = {.size = sizeof no_reads, .denied = CORELANE_RIGHT_READ};
    OK(corelane_alloc(b, 2 << 20, &no_reads, &theirs));
    OK(corelane_region_key(theirs, &key));
    HOLDS(corelane_region_len(theirs) == 2 << 20 && corelane_region_data(own) == words);
    uint64_t *there = corelane_region_data(theirs);

    pthread_t receiver;
    pthread_create(&receiver, NULL, receive_large, theirs);
    OK(corelane_run(at_a, OP(.kind = CORELANE_OP_SEND, .peer = to_b, .data = words, .len = sizeof words), NULL));
    pthread_join(receiver, NULL);
    HOLDS(memcmp(there + 1, words, sizeof words) == 0);

    corelane_piece piece = {.local = 80, .remote = 0, .len = 8};
    corelane_op copy = *OP(.kind = CORELANE_OP_WRITE, .peer = to_b, .region = own, .key = &key, .pieces = &piece,
                           .count = 1, .flags = CORELANE_NOTIFY, .tag = 9, .data = "in", .len = 3);
    OK(corelane_run(at_a, &copy, NULL));
    char note[3];
    OK(corelane_recv(at_b, NULL, 9, 0, note, sizeof note, NULL));
    HOLDS(strcmp(note, "in") == 0 && there[0] == 30);

    OK(corelane_run(at_a, OP(.kind = CORELANE_OP_FETCH_ADD, .peer = to_b, .key = &key, .value = 5), &done));
    HOLDS(done.value == 30);
    OK(corelane_run(at_a, OP(.kind = CORELANE_OP_COMPARE_SWAP, .peer = to_b, .key = &key, .expected = 35, .value = 1), &done));
    OK(corelane_run(at_a, OP(.kind = CORELANE_OP_FLUSH, .peer = to_b), NULL));
    HOLDS(done.value == 35 && there[0] == 1);

    copy.kind = CORELANE_OP_READ;
    FAILS(corelane_run(at_a, &copy, NULL), DENIED, "rights");
    FAILS(corelane_run(at_a, OP(.kind = CORELANE_OP_RECV, .region = own, .offset = 1, .len = sizeof words), NULL),
          OUT_OF_BOUNDS, "outside");
    OK(corelane_region_free(theirs));
    copy.kind = CORELANE_OP_WRITE;
    FAILS(corelane_run(at_a, &copy, NULL), BAD_KEY, "stale");
    corelane_detach(a);
    OK(corelane_region_free(own));
}

static void parts(void) {
    pair(CORELANE_THREAD_SINGLE);
    static char theirs[3][9] = {"abcdefgh", "ijklmnop", "qrstuvwx"}, mine[3][9];
    corelane_region *local[3], *remote[3];
    corelane_key keys[3];
    corelane_part parts[3];
    for (int at = 0; at < 3; at++) {
        OK(corelane_register(a, mine[at], 8, NULL, &local[at]));
        OK(corelane_register(b, theirs[at], 8, NULL, &remote[at]));
        OK(corelane_region_key(remote[at], &keys[at]));
        parts[at] = (corelane_part){.region = local[at], .key = &keys[at]};
    }
    corelane_piece shared[] = {{0, 6, 2}, {2, 0, 1}}, own = {0, 3, 4};
    corelane_strided odd = {.first = {0, 1, 1}, .count = 4, .local_stride = 1, .remote_stride = 2};
    parts[1].pieces = &own, parts[1].count = 1, parts[2].strided = &odd;
    corelane_op op = *OP(.kind = CORELANE_OP_READ, .peer = to_b, .parts = parts, .part_count = 3, .pieces = shared,
                         .count = 2, .flags = CORELANE_NOTIFY, .tag = 4);
    OK(corelane_run(at_a, &op, NULL));
    HOLDS(!strcmp(mine[0], "gha") && !strcmp(mine[1], "lmno") && !strcmp(mine[2], "rtvx"));
    OK(corelane_run(at_b, OP(.kind = CORELANE_OP_DISCARD, .tag = 4), NULL));
    static char note[CORELANE_MAX_IN_PLACE];
    FAILS(corelane_try_recv(at_b, NULL, 4, 0, note, sizeof note, NULL), WOULD_BLOCK, "");

    op.kind = CORELANE_OP_WRITE;
    for (int at = 0; at < 3; at++) memcpy(mine[at], "1234", 4);
    OK(corelane_run(at_a, &op, NULL));
    HOLDS(!strcmp(theirs[0], "3bcdef12") && !strcmp(theirs[1], "ijk1234p") && !strcmp(theirs[2], "q1s2u3w4"));
    OK(corelane_run(at_a, OP(.kind = CORELANE_OP_READ, .peer = to_b, .region = local[0], .key = &keys[1], .strided = &odd), NULL));
    HOLDS(!strcmp(mine[0], "j13p"));

    odd.count = 5;
    FAILS(corelane_run(at_a, &op, NULL), OUT_OF_BOUNDS, "fit");
    op.strided = &odd;
    FAILS(corelane_run(at_a, &op, NULL), INVALID_INPUT, "pieces or strided");
    op.strided = NULL, op.pieces = NULL, op.count = 0;
    FAILS(corelane_run(at_a, &op, NULL), INVALID_INPUT, "page list");
    op.region = local[0];
    FAILS(corelane_run(at_a, &op, NULL), INVALID_INPUT, "op.parts");
}

static void asynchronous(void) {
    pair(CORELANE_THREAD_SINGLE);
    corelane_lane *small;
    corelane_client *shallow;
    OK(corelane_attach(OPTIONS(.depth = 3), &shallow));
    OK(corelane_open_lane(shallow, CORELANE_THREAD_SERIALIZED, &small));
    corelane_op receives[4];
    for (uint64_t tag = 0; tag < 4; tag++) receives[tag] = *OP(.kind = CORELANE_OP_RECV, .tag = tag, .context = 10 + tag);
    receives[0].timeout_ns = 1000;
    uint64_t ids[4];
    size_t count;
    OK(corelane_post_burst(small, receives, 4, ids, &count));
    HOLDS(count == 3);
    FAILS(corelane_post(small, &receives[3], NULL), WOULD_BLOCK, "");

    corelane_completion done = next(small);
    HOLDS(done.context == 10 && done.status == CORELANE_TIMED_OUT && strstr(done.error, "deadline"));
    OK(corelane_cancel(small, ids[1]));
    done = next(small);
    HOLDS(done.id == ids[1] && done.status == CORELANE_CANCELLED && !done.outcome_is_unknown);

    corelane_peer *to_small;
    OK(corelane_peer_at(at_a, corelane_address(small), &to_small));
    struct pollfd watch = {.events = POLLIN};
    for (int is_sent = 0;;) {
        OK(corelane_wait(small, 0, &done, 1, &count));
        if (count == 1) break;
        if (corelane_arm(small, &watch.fd) == CORELANE_WOULD_BLOCK) continue;
        if (!is_sent++) OK(corelane_send(at_a, to_small, 2, NULL, 0));
        HOLDS(poll(&watch, 1, 20000) == 1);
    }
    HOLDS(done.context == 12 && done.status == CORELANE_OK);
    corelane_close_lane(small);
    corelane_close_lane(at_a);
    OK(corelane_send(at_a, to_b, 0, NULL, 0));
}

static void bad_arguments(void) {
    corelane_client *client = (corelane_client *)8;
    FAILS(corelane_attach(NULL, NULL), INVALID_INPUT, "null");
    FAILS(corelane_attach(&(corelane_options){.name = "x"}, &client), INVALID_INPUT, "sizeof");
    HOLDS(client == NULL);
    FAILS(corelane_attach(OPTIONS(.name = "a b"), &client), INVALID_INPUT, "printable");
    FAILS(corelane_attach(OPTIONS(.name = "\xff"), &client), INVALID_INPUT, "UTF-8");
    FAILS(corelane_attach(OPTIONS(.idle = 9), &client), INVALID_INPUT, "idle");
    FAILS(corelane_attach(OPTIONS(.engine = CORELANE_ENGINE_DAEMON, .socket = "absent"), &client), NO_ENGINE, "absent");
    FAILS(corelane_attach(OPTIONS(.depth = 65537), &client), INVALID_INPUT, "depth");
    FAILS(corelane_attach(OPTIONS(.timeout_ns = -5), &client), INVALID_INPUT, "negative");
    const char *settings[] = {"select.transport=tcp", NULL};
    FAILS(corelane_attach(OPTIONS(.settings = settings), &client), BAD_CONFIG, "select.transports");
    FAILS(corelane_attach(OPTIONS(.settings = settings, .socket = "absent"), &client), INVALID_INPUT, "both");

    pair(CORELANE_THREAD_SINGLE);
    corelane_region *region;
    FAILS(corelane_attach(OPTIONS(.name = "a"), &client), REFUSED, "");
    FAILS(corelane_send(NULL, to_b, 0, "", 0), INVALID_INPUT, "lane is null");
    FAILS(corelane_send(at_a, to_b, 0, NULL, 1), INVALID_INPUT, "data is null");
    FAILS(corelane_send(at_a, to_b, 0, "", SIZE_MAX), INVALID_INPUT, "length");
    FAILS(corelane_send(at_b, to_b, 0, "", 0), INVALID_INPUT, "another lane");
    FAILS(corelane_alloc(a, SIZE_MAX, NULL, &region), SYSTEM, "allocate");
    FAILS(corelane_post(at_a, OP(.kind = 99), NULL), INVALID_INPUT, "kind");
    FAILS(corelane_post(at_a, OP(.kind = CORELANE_OP_FETCH_ADD, .peer = to_b), NULL), INVALID_INPUT, "op.key");
    FAILS(corelane_post(at_a, OP(.key = &(corelane_key){.len = 255}), NULL), INVALID_INPUT, "not a key");
    FAILS(corelane_post(at_a, OP(.kind = CORELANE_OP_RECV, .timeout_ns = INT64_MIN), NULL), INVALID_INPUT, "negative");
    FAILS(corelane_wait(at_a, -1000, &(corelane_completion){0}, 1, &(size_t){0}), INVALID_INPUT, "negative");
    HOLDS(strcmp(corelane_status_name(-1), "unknown status") == 0);
    corelane_detach(NULL);
    corelane_peer_free(NULL);
    OK(corelane_region_free(NULL));
}

static void panic(void) {
    pair(CORELANE_THREAD_SINGLE);
    // So many operations are within an array's limit, but overflow the library's own list of them.
    size_t posted, too_many = PTRDIFF_MAX / sizeof(corelane_op);
    FAILS(corelane_post_burst(at_a, OP(.kind = 0), too_many, NULL, &posted), INTERNAL, "overflow");
}

static void other_releases(void) {
    corelane_options older = {.size = offsetof(corelane_options, thread_mode), .name = "old", .idle = 99};
    OK(corelane_attach(&older, &a));
    HOLDS(strcmp(corelane_address(corelane_first_lane(a)), "old") == 0);
    struct {
        corelane_options known;
        uint64_t added;
    } newer = {.known.size = sizeof newer};
    OK(corelane_attach(&newer.known, &b));
    newer.added = 1;
    FAILS(corelane_attach(&newer.known, &b), INVALID_INPUT, "later release");

    // The first release's layout and numbers, which no later one may change.
    HOLDS(offsetof(corelane_options, flags) == 84 && offsetof(corelane_region_options, atomic_nic) == 16);
    HOLDS(offsetof(corelane_op, context) == 120 && offsetof(corelane_completion, value) == 56);
    HOLDS(sizeof(corelane_completion) == 96 && sizeof(corelane_key) == 64 && CORELANE_INTERNAL == 23);
}

static void *send_many(void *count) {
    corelane_status status = CORELANE_OK;
    for (uintptr_t sent = 0; sent < (uintptr_t)count && status == CORELANE_OK; sent++) {
        status = corelane_send(at_a, to_b, 0, &sent, sizeof sent);
    }
    return (void *)(intptr_t)status;
}

static corelane_status send_from_another_thread(void) {
    pthread_t thread;
    void *status;
    pthread_create(&thread, NULL, send_many, (void *)1);
    pthread_join(thread, &status);
    return (intptr_t)status;
}

static void single(void) {
    int funneled = 1;
    pair(funneled);
    HOLDS(corelane_thread_mode(at_a) == CORELANE_THREAD_SINGLE);
    HOLDS(send_from_another_thread() == CORELANE_WRONG_THREAD);
    OK(corelane_send(at_a, to_b, 0, NULL, 0));
}

static void *attach_pair(void *unused) {
    pair(CORELANE_THREAD_SINGLE);
    return unused;
}

static void single_after_its_thread(void) {
    pthread_t owner, successor;
    void *status;
    pthread_create(&owner, NULL, attach_pair, NULL);
    pthread_join(owner, NULL);
    pthread_create(&successor, NULL, send_many, (void *)1);
    pthread_join(successor, &status);
    HOLDS(pthread_equal(owner, successor));
    HOLDS((intptr_t)status == CORELANE_WRONG_THREAD);
}

static void *send_large(void *unused) {
    static char large[1 << 20];
    OK(corelane_send(at_a, to_b, 5, large, sizeof large));
    return unused;
}

static void serialized(void) {
    pair(CORELANE_THREAD_SERIALIZED);
    OK(send_from_another_thread());
    pthread_t sender;
    pthread_create(&sender, NULL, send_large, NULL);
    // Once its header has come, the sender is inside its call until the message is received.
    FAILS(corelane_recv(at_b, NULL, 5, 0, NULL, 0, NULL), TRUNCATED, "");
    FAILS(corelane_try_send(at_a, to_b, 0, NULL, 0), WRONG_THREAD, "serialized");
    OK(corelane_recv(at_b, NULL, 5, 0, malloc(1 << 20), 1 << 20, NULL));
    pthread_join(sender, NULL);
    OK(corelane_send(at_a, to_b, 0, NULL, 0));
}

static void multi(void) {
    int unknown_level = 17;
    pair(unknown_level);
    HOLDS(corelane_thread_mode(at_a) == CORELANE_THREAD_MULTI);
    pthread_t threads[4];
    for (int index = 0; index < 4; index++) pthread_create(&threads[index], NULL, send_many, (void *)1000);
    uintptr_t sum = 0, word;
    for (int count = 0; count < 4000; count++, sum += word) OK(corelane_recv(at_b, NULL, 0, 0, &word, sizeof word, NULL));
    HOLDS(sum == 4 * 499500);
    for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
}

static void forked(void) {
    pair(CORELANE_THREAD_SINGLE);
    if (fork() == 0) {
        FAILS(corelane_send(at_a, to_b, 0, NULL, 0), FORKED, "parent");
        corelane_detach(a);
        corelane_detach(b);
        OK(corelane_attach(NULL, &a));
        OK(corelane_peer_at(corelane_first_lane(a), "b", &to_b));
        OK(corelane_send(corelane_first_lane(a), to_b, 3, NULL, 0));
        corelane_detach(a);
        _exit(0);
    }
    OK(corelane_recv(at_b, NULL, 3, 0, NULL, 0, NULL));
    int status;
    HOLDS(wait(&status) > 0 && status == 0);
}

static void *free_region(void *region) {
    OK(corelane_region_free(region));
    return NULL;
}

static void freed_region(void) {
    pair(CORELANE_THREAD_SINGLE);
    static char memory[8], text[8];
    corelane_region *region;
    corelane_peer *to_a;
    OK(corelane_register(a, memory, sizeof memory, NULL, &region));
    OK(corelane_post(at_a, OP(.kind = CORELANE_OP_RECV, .region = region, .len = sizeof memory), NULL));
    pthread_t other;
    pthread_create(&other, NULL, free_region, region);
    pthread_join(other, NULL);
    OK(corelane_peer_at(at_b, "a", &to_a));
    OK(corelane_send(at_b, to_a, 0, "late", 5));
    HOLDS(next(at_a).status != CORELANE_OK && memory[0] == 0);
    OK(corelane_recv(at_a, NULL, 0, 0, text, sizeof text, NULL));
}

enum { LAST_MESSAGES = 200 };

static void send_last_messages(void) {
    static char data[CORELANE_MAX_IN_PLACE];
    for (int tag = 0; tag < LAST_MESSAGES; tag++) OK(corelane_send(at_a, to_b, tag, data, sizeof data));
}

// Three children end without detaching: by returning from main, by exit, and after a handler that sends.
static void exits(void) {
    const char *tcp[] = {"network.listen=127.0.0.1:0", "select.transports=tcp", NULL};
    OK(corelane_attach(OPTIONS(.settings = tcp), &b));
    at_b = corelane_first_lane(b);
    for (int way = 0; way < 3; way++) {
        if (fork() == 0) {
            if (way == 2) atexit(send_last_messages);
            OK(corelane_attach(OPTIONS(.settings = tcp), &a));
            at_a = corelane_first_lane(a);
            OK(corelane_peer_at(at_a, corelane_address(at_b), &to_b));
            if (way < 2) send_last_messages();
            if (way == 0) return;
            exit(0);
        }
        static char data[CORELANE_MAX_IN_PLACE];
        corelane_completion done = {0};
        for (uint64_t tag = 0; tag < LAST_MESSAGES; tag++) {
            OK(corelane_recv(at_b, done.peer, 0, CORELANE_ANY_TAG, data, sizeof data, &done));
            HOLDS(done.tag == tag);
        }
        int status;
        HOLDS(wait(&status) > 0 && status == 0);
    }
}

static void statistics(void) {
    const char *json;
    FAILS(corelane_stat(&json), NO_ENGINE, "no engine is running");
    HOLDS(json == NULL);
    pair(CORELANE_THREAD_SINGLE);
    OK(corelane_send(at_a, to_b, 43, "", 0));
    do OK(corelane_stat(&json));
    while (!strstr(json, "\"tag\":43"));
    HOLDS(strstr(json, "\"kind\":\"embedded\""));
}

#include "streams.c"

int main(int argc, char **argv) {
#define CASE(name) \
    if (argc == 2 && strcmp(argv[1], #name) == 0) return name(), 0
    CASE(messages);
    CASE(regions);
    CASE(parts);
    CASE(asynchronous);
    CASE(bad_arguments);
    CASE(panic);
    CASE(other_releases);
    CASE(single);
    CASE(single_after_its_thread);
    CASE(serialized);
    CASE(multi);
    CASE(forked);
    CASE(freed_region);
    CASE(exits);
    CASE(statistics);
    CASE(streams);
    return 2;
}
