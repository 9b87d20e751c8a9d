/* The far end of a data-checking exchange, on plain libibverbs and none of our code.
 * foreign_peer.rs holds the other end and describes a round. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)

enum { AREA = 4096, ROUNDS = 200, GID_INDEX = 3, FIRST_PACKET = 0xfffffe };
enum { RECEIVED = 0, WRITTEN = AREA, READABLE = 2 * AREA, SCRATCH = 3 * AREA, WORD = 4 * AREA };
static const uint64_t STEP = 0x0100000000000203;

static _Alignas(4096) unsigned char memory[5 * AREA];
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static uint64_t far_address;
static uint32_t far_key;

static unsigned char pattern(size_t seed, size_t at) { return seed * 131 + at * 7 + (at >> 8) + (seed >> 8); }

static void fill(size_t offset, size_t seed, size_t len) {
    for (size_t at = 0; at < len; at++) memory[offset + at] = pattern(seed, at);
}

static int holds(size_t offset, size_t seed, size_t len) {
    for (size_t at = 0; at < len; at++)
        if (memory[offset + at] != pattern(seed, at)) return 0;
    return 1;
}

static uint64_t word(size_t offset) {
    uint64_t value;
    memcpy(&value, memory + offset, sizeof value);
    return value;
}

static struct ibv_wc next(void) {
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0) {
        CHECK(ibv_req_notify_cq(cq, 0) == 0);
        if (ibv_poll_cq(cq, 1, &wc) != 0) break;
        struct ibv_cq *woken;
        void *context;
        CHECK(ibv_get_cq_event(channel, &woken, &context) == 0);
        ibv_ack_cq_events(cq, 1);
    }
    CHECK(wc.status == IBV_WC_SUCCESS);
    return wc;
}

static void expect(void) {
    struct ibv_sge sge = {(uintptr_t)memory + RECEIVED, AREA, mr->lkey};
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    CHECK(ibv_post_recv(qp, &wr, &bad) == 0);
}

/* Posts a request whose local buffer is the scratch area. */
static void post(struct ibv_send_wr wr, uint32_t len) {
    struct ibv_sge sge = {(uintptr_t)memory + SCRATCH, len, mr->lkey};
    struct ibv_send_wr *bad;
    wr.sg_list = &sge;
    wr.num_sge = 1;
    CHECK(ibv_post_send(qp, &wr, &bad) == 0);
}

static void run(struct ibv_send_wr wr, uint32_t len) {
    wr.send_flags = IBV_SEND_SIGNALED;
    post(wr, len);
    CHECK(!(next().opcode & IBV_WC_RECV));
}

static struct ibv_context *open_device(const char *name) {
    struct ibv_device **device = ibv_get_device_list(NULL);
    while (device && *device && strcmp(ibv_get_device_name(*device), name) != 0) device++;
    CHECK(device && *device);
    return ibv_open_device(*device);
}

static void connect_over_stdio(struct ibv_context *context) {
    const int access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    struct ibv_pd *pd;
    CHECK(context && (pd = ibv_alloc_pd(context)));
    CHECK((mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | access)));
    CHECK((channel = ibv_create_comp_channel(context)) && (cq = ibv_create_cq(context, 32, NULL, channel, 0)));
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {16, 16, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK((qp = ibv_create_qp(pd, &init)));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = access};
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);

    char text[64];
    CHECK(scanf("%63s %u %u %" SCNu64 " %u", text, &attr.dest_qp_num, &attr.rq_psn, &far_address, &far_key) == 5);
    attr.ah_attr = (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}};
    CHECK(inet_pton(AF_INET6, text, &attr.ah_attr.grh.dgid) == 1);
    attr.qp_state = IBV_QPS_RTR;
    attr.path_mtu = IBV_MTU_1024;
    attr.max_dest_rd_atomic = attr.max_rd_atomic = 1;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
    attr.qp_state = IBV_QPS_RTS;
    attr.sq_psn = FIRST_PACKET;
    attr.timeout = 16;
    attr.retry_cnt = 6;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
    expect();
    union ibv_gid gid;
    CHECK(ibv_query_gid(context, 1, GID_INDEX, &gid) == 0);
    printf("%s %u %u %" PRIuPTR " %u\n", inet_ntop(AF_INET6, &gid, text, sizeof text), qp->qp_num, FIRST_PACKET,
           (uintptr_t)memory, mr->rkey);
    fflush(stdout);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    fill(READABLE, 1000, AREA);
    connect_over_stdio(open_device(argv[1]));
    for (uint32_t round = 0; round < ROUNDS; round++) {
        const uint32_t len = 1 + round * round % 3001;
        struct ibv_wc wc = next();
        CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == len);
        CHECK((wc.wc_flags & IBV_WC_WITH_IMM) && ntohl(wc.imm_data) == round);
        CHECK(holds(WRITTEN, round, len) && holds(RECEIVED, round + 1, len));
        CHECK(word(WORD) == 2 * (round + 1) * STEP);
        expect();

        run((struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ, .wr.rdma = {far_address + READABLE, far_key}}, len);
        CHECK(holds(SCRATCH, 2000, len));
        const uint64_t before = 2 * round * STEP, at = far_address + WORD;
        run((struct ibv_send_wr){.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = {at, STEP, 0, far_key}}, 8);
        CHECK(word(SCRATCH) == before);
        run((struct ibv_send_wr){.opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
                                 .wr.atomic = {at, before + STEP, before + 2 * STEP, far_key}}, 8);
        CHECK(word(SCRATCH) == before + STEP);
        fill(SCRATCH, round + 2, len);
        run((struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .imm_data = htonl(round),
                                 .wr.rdma = {far_address + WRITTEN, far_key}}, len);
        /* Unsignalled, because its completion would race the next round's receive. */
        fill(SCRATCH, round + 3, len);
        post((struct ibv_send_wr){.opcode = IBV_WR_SEND}, len);
    }
    CHECK(getchar() == '\n' && getchar() == EOF);
    return 0;
}
