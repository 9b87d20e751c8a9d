/* A small mlx5 driver, on the vendor's header, that makes the one mistake named by its argument.
 * It writes 8 bytes to its own memory, and prints the first completion's syndrome, "refused" if a verb
 * fails, or the number of an asynchronous event that comes instead. */
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)

static const char *mistake;
static uint64_t memory[2] = {0x0102030405060708, 0};

static int makes(const char *name) { return strcmp(mistake, name) == 0; }

static void modify(struct ibv_qp *qp, struct ibv_qp_attr *attr, enum ibv_qp_state state, int mask) {
    attr->qp_state = state;
    if (ibv_modify_qp(qp, attr, IBV_QP_STATE | mask) == 0) return;
    puts("refused");
    exit(0);
}

static void connect_to(struct ibv_qp *qp, struct ibv_qp *peer) {
    struct ibv_qp_attr attr = {
        .port_num = 1,
        .qp_access_flags = makes("pair forbids writes") ? 0 : IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = makes("mtu too large") ? IBV_MTU_4096 : IBV_MTU_1024,
        .dest_qp_num = peer->qp_num,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 3, .hop_limit = !makes("no hop limit")}},
        .timeout = 14,
    };
    CHECK(ibv_query_gid(qp->context, 1, 3, &attr.ah_attr.grh.dgid) == 0);
    if (!makes("skipped state"))
        modify(qp, &attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (makes("not connected")) return;
    modify(qp, &attr, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                       IBV_QP_MIN_RNR_TIMER | (makes("missing attribute") ? 0 : IBV_QP_RQ_PSN));
    modify(qp, &attr, IBV_QPS_RTS,
           IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

struct write {
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    struct mlx5_wqe_data_seg data;
    uint8_t padding[16];
};

static struct write build(uint16_t index, uint32_t pair, uint32_t lkey, uint32_t rkey) {
    struct write request = {0};
    mlx5dv_set_ctrl_seg(&request.control, index + makes("wrong index"),
                        makes("unknown opcode") ? 0x7f : MLX5_OPCODE_RDMA_WRITE, 0, pair + makes("wrong pair"),
                        MLX5_WQE_CTRL_CQ_UPDATE, makes("missing segment") ? 1 : 3, makes("reserved control"), 0);
    request.remote.raddr = htobe64((uintptr_t)&memory[1] + makes("past remote end"));
    request.remote.rkey = htobe32(rkey);
    mlx5dv_set_data_seg(&request.data, makes("zero length") ? 0 : 8, lkey,
                        (uintptr_t)&memory[0] - makes("before local start"));
    if (makes("inline too long")) request.data.byte_count = htobe32(MLX5_INLINE_SEG | 13);
    return request;
}

static void post(struct ibv_qp *qp, struct mlx5dv_qp *ring, uint16_t count, uint32_t lkey, uint32_t rkey) {
    struct write *blocks = ring->sq.buf;
    for (uint16_t index = 0; index < count; index++) blocks[index] = build(index, qp->qp_num, lkey, rkey);
    __sync_synchronize();
    ring->dbrec[MLX5_SND_DBR] = htobe32(count + makes("ring overrun") * ring->sq.wqe_cnt);
    __sync_synchronize();
    uint64_t words[8];
    memcpy(words, &blocks[count - 1], sizeof words);
    volatile uint64_t *doorbell = ring->bf.reg;
    if (makes("stale blueflame")) doorbell[2] = ~words[2];
    doorbell[0] = words[0] ^ makes("stray doorbell");
}

static void report(struct ibv_context *context, struct mlx5dv_cq *ring) {
    volatile struct mlx5_err_cqe *first = ring->buf;
    while (makes("completion overrun") || first->op_own >> 4 == MLX5_CQE_INVALID) {
        struct ibv_async_event event;
        if (poll(&(struct pollfd){context->async_fd, POLLIN}, 1, 1) != 1) continue;
        CHECK(ibv_get_async_event(context, &event) == 0);
        if (event.event_type == IBV_EVENT_QP_ACCESS_ERR) continue;
        puts(event.event_type == IBV_EVENT_CQ_ERR ? "CQ error" : ibv_event_type_str(event.event_type));
        return;
    }
    __sync_synchronize();
    const int failed = first->op_own >> 4 == MLX5_CQE_REQ_ERR;
    CHECK(memory[1] == (failed ? 0 : memory[0]));
    printf("0x%02x\n", failed ? first->syndrome : 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    mistake = argv[1];
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_pd *pd, *other;
    CHECK(devices && *devices && (context = ibv_open_device(*devices)));
    CHECK((pd = ibv_alloc_pd(context)) && (other = ibv_alloc_pd(context)));
    const int rights = IBV_ACCESS_LOCAL_WRITE | (makes("region forbids writes") ? 0 : IBV_ACCESS_REMOTE_WRITE);
    struct ibv_mr *from = ibv_reg_mr(makes("other domain") ? other : pd, &memory[0], 8, 0);
    struct ibv_mr *to = ibv_reg_mr(pd, &memory[1], 8, rights);
    struct ibv_cq *cq = ibv_create_cq(context, 3, NULL, NULL, 0);
    CHECK(from && to && cq);
    const uint32_t lkey = from->lkey, rkey = to->rkey;
    if (makes("stale local key")) CHECK(ibv_dereg_mr(from) == 0);
    if (makes("stale remote key")) CHECK(ibv_dereg_mr(to) == 0);

    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {16, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &init), *peer = ibv_create_qp(pd, &init);
    CHECK(qp && peer);
    connect_to(qp, peer);
    connect_to(peer, qp);

    struct mlx5dv_qp send_ring = {0};
    struct mlx5dv_cq completion_ring = {0};
    struct mlx5dv_obj objects = {.qp = {qp, &send_ring}, .cq = {cq, &completion_ring}};
    CHECK(mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) == 0);
    post(qp, &send_ring, makes("completion overrun") ? completion_ring.cqe_cnt + 1 : 1, lkey, rkey);
    report(context, &completion_ring);
    return 0;
}
