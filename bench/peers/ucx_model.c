/* UCX's side of the rows of `corelane-bench compare` that ucx_perftest cannot give: scattered pages
 * between two UCP workers of one thread, on the NIC model.
 *
 *   ucx-model                                    the work of `instructions`; run it under callgrind
 *   ucx-model write|read ENDPOINTS WARM_UP SECONDS    a stream of pages; prints its pass as JSON
 */

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

enum { REPEATS = 5, BURST = 32, BURSTS = 4, PAGE = 4096, PAGES = 2048, SPAN = 2 * PAGES * PAGE };
enum { MOST_ENDPOINTS = 64, IN_FLIGHT = 1024 };

#define REQUIRE(holds) \
    do { \
        if (!(holds)) { \
            fprintf(stderr, "ucx-model: failed: %s\n", #holds); \
            exit(1); \
        } \
    } while (0)

struct memory {
    char *bytes;
    ucp_mem_h handle;
};

static ucp_context_h context;
static ucp_worker_h near, far;
static ucp_ep_h endpoints[MOST_ENDPOINTS];
static ucp_rkey_h keys[MOST_ENDPOINTS];
static struct memory source, sink, target;
static size_t local[PAGES], remote[PAGES];
/* The request that ends the work, until it has. */
static void *flush;
static int panel;

static struct memory map(void)
{
    struct memory memory = {.bytes = aligned_alloc(PAGE, SPAN)};
    REQUIRE(memory.bytes);
    memset(memory.bytes, 0, SPAN);
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = memory.bytes,
        .length = SPAN,
    };
    REQUIRE(ucp_mem_map(context, &params, &memory.handle) == UCS_OK);
    return memory;
}

static ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h to)
{
    ucp_address_t *address;
    size_t len;
    ucp_ep_h ep;
    REQUIRE(ucp_worker_get_address(to, &address, &len) == UCS_OK);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    REQUIRE(ucp_ep_create(from, &params, &ep) == UCS_OK);
    return ep;
}

static void set_up(int endpoint_count)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_worker_params_t worker = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    REQUIRE(ucp_init(&params, NULL, &context) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &worker, &near) == UCS_OK);
    REQUIRE(ucp_worker_create(context, &worker, &far) == UCS_OK);
    source = map(), sink = map(), target = map();

    void *packed;
    size_t len;
    REQUIRE(ucp_rkey_pack(context, target.handle, &packed, &len) == UCS_OK);
    for (int index = 0; index < endpoint_count; index++) {
        endpoints[index] = connect_to(near, far);
        REQUIRE(ucp_ep_rkey_unpack(endpoints[index], packed, &keys[index]) == UCS_OK);
    }
    for (size_t at = 0; at < SPAN; at++)
        source.bytes[at] = (char)(at * 7 + at / PAGE);
    /* Every other page, in another order on each side. */
    for (size_t page = 0; page < PAGES; page++) {
        local[page] = page * 389 % PAGES * 2 * PAGE;
        remote[page] = page * 757 % PAGES * 2 * PAGE;
    }

    char path[4096];
    snprintf(path, sizeof path, "%s/panel-1-0", getenv("NIC_MODEL_FABRIC"));
    REQUIRE((panel = open(path, O_RDONLY)) >= 0);
}

static uint64_t idle_turns(void)
{
    uint64_t counters[3];
    REQUIRE(pread(panel, counters, sizeof counters, 0) == sizeof counters);
    return counters[2];
}

/* Waits until the NIC has done all that it was given. */
static void settle(void)
{
    for (uint64_t enough = idle_turns() + 2; idle_turns() < enough;)
        usleep(200);
}

/* Only the flush is waited for, which is UCX's cheapest way to learn that all is done. */
static inline void forget(ucs_status_ptr_t request)
{
    REQUIRE(!UCS_PTR_IS_ERR(request));
    if (request)
        ucp_request_free(request);
}

static void end_with_flush(void)
{
    ucp_request_param_t param = {0};
    flush = ucp_ep_flush_nbx(endpoints[0], &param);
    REQUIRE(!UCS_PTR_IS_ERR(flush));
}

static void write_words(void)
{
    ucp_request_param_t param = {0};
    for (size_t at = PAGE; at < PAGE + 64 * BURST; at += 64)
        forget(ucp_put_nbx(endpoints[0], source.bytes + at, 8, (uintptr_t)target.bytes + at,
                           keys[0], &param));
    end_with_flush();
}

static ucp_request_param_t from_memory(struct memory memory)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND,
        .memh = memory.handle,
    };
}

static inline ucs_status_ptr_t put_page(size_t page, int way, const ucp_request_param_t *param)
{
    return ucp_put_nbx(endpoints[way], source.bytes + local[page], PAGE,
                       (uintptr_t)target.bytes + remote[page], keys[way], param);
}

static inline ucs_status_ptr_t get_page(size_t page, int way, const ucp_request_param_t *param)
{
    return ucp_get_nbx(endpoints[way], sink.bytes + local[page], PAGE,
                       (uintptr_t)target.bytes + remote[page], keys[way], param);
}

static void write_pages(void)
{
    ucp_request_param_t param = from_memory(source);
    for (size_t page = 0; page < PAGES; page++)
        forget(put_page(page, 0, &param));
    end_with_flush();
}

static void read_pages(void)
{
    ucp_request_param_t param = from_memory(sink);
    for (size_t page = 0; page < PAGES; page++)
        forget(get_page(page, 0, &param));
    end_with_flush();
}

static void poll_far(void)
{
    while (ucp_worker_progress(far))
        ;
}

static void poll_near(void)
{
    ucs_status_t status = UCS_INPROGRESS;
    while (status == UCS_INPROGRESS && ucp_worker_progress(near))
        status = ucp_request_check_status(flush);
    if (status == UCS_INPROGRESS)
        return;
    REQUIRE(status == UCS_OK);
    ucp_request_free(flush);
    flush = NULL;
}

__attribute__((noipa)) void counted(void (*stretch)(void))
{
    stretch();
    /* A tail call would leave this function early. */
    __asm__ volatile("");
}

/* A repeat below 0 is the warm-up, which is not counted. */
static void add(int repeat, int ops, const char *work, const char *end, void (*stretch)(void))
{
    if (repeat < 0) {
        stretch();
        return;
    }
    printf("%d %d %s, %s\n", repeat, ops, work, end);
    counted(stretch);
}

static void count(int repeat, int ops, const char *work, void (*post)(void))
{
    add(repeat, ops, work, "initiator", post);
    while (flush) {
        settle();
        add(repeat, ops, work, "target", poll_far);
        settle();
        add(repeat, ops, work, "initiator", poll_near);
    }
}

static void count_all(void)
{
    set_up(1);
    for (int repeat = -1; repeat < REPEATS; repeat++) {
        for (int burst = 0; burst < BURSTS; burst++)
            count(repeat, BURSTS * BURST, "write in bursts of 32", write_words);
        count(repeat, PAGES, "4 KiB page written", write_pages);
        count(repeat, PAGES, "4 KiB page read", read_pages);
    }
    for (size_t page = 0; page < PAGES; page++)
        REQUIRE(!memcmp(source.bytes + local[page], sink.bytes + local[page], PAGE));
    for (size_t at = PAGE; at < PAGE + 64 * BURST; at += 64)
        REQUIRE(!memcmp(source.bytes + at, target.bytes + at, 8));
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void note_end(void *request, ucs_status_t status, void *ended)
{
    REQUIRE(status == UCS_OK);
    ucp_request_free(request);
    ++*(size_t *)ended;
}

/* Keeps pages in flight for so long, on each endpoint in turn; returns how many have moved. */
static size_t pass(int reads, int ways, double seconds)
{
    size_t posted = 0, ended = 0;
    ucp_request_param_t param = from_memory(reads ? sink : source);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    param.cb.send = note_end, param.user_data = &ended;
    for (double until = now() + seconds; ended < posted || now() < until;) {
        for (; posted < ended + IN_FLIGHT && now() < until; posted++) {
            void *request = (reads ? get_page : put_page)(posted % PAGES, posted % ways, &param);
            /* A page that had ended at once would have been copied, and not yet have arrived. */
            REQUIRE(UCS_PTR_IS_PTR(request));
        }
        ucp_worker_progress(near), ucp_worker_progress(far);
    }
    return ended;
}

static void stream(int reads, int ways, double warm_up, double seconds)
{
    REQUIRE(ways >= 1 && ways <= MOST_ENDPOINTS);
    set_up(ways);
    for (size_t page = 0; reads && page < PAGES; page++)
        memcpy(target.bytes + remote[page], source.bytes + local[page], PAGE);
    pass(reads, ways, warm_up);
    double began = now();
    size_t pages = pass(reads, ways, seconds);
    double took = now() - began;
    for (size_t page = 0; page < pages && page < PAGES; page++) {
        char *found = reads ? sink.bytes + local[page] : target.bytes + remote[page];
        REQUIRE(!memcmp(source.bytes + local[page], found, PAGE));
    }
    printf("{\"seconds\": %f, \"ops\": %zu, \"percentiles\": [], \"is_sound\": true}\n", took, pages);
}

int main(int argc, char **argv)
{
    alarm(600);
    if (argc == 5)
        stream(!strcmp(argv[1], "read"), atoi(argv[2]), atof(argv[3]), atof(argv[4]));
    else
        count_all();
    fflush(stdout);
    _exit(0);
}
