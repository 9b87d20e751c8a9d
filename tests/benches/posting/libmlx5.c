/* The peer in the count of instructions: libmlx5's ibv_wr_* calls at their cheapest, with a thread
 * domain and a single-threaded extended completion queue, so that no lock is taken.
 * usage: libmlx5 pointer|inline BURSTS */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    do { if (!(condition)) { fprintf(stderr, "line %d: %s\n", __LINE__, #condition); exit(1); } } while (0)
#define MEASURED __attribute__((noipa))

enum { BURST = 16, GID_INDEX = 3 };

struct write {
    uint64_t from, to;
    uint32_t len, lkey, rkey;
};

static inline int post(struct ibv_qp_ex *qp, const struct write *burst, size_t count, int is_inline) {
    ibv_wr_start(qp);
    for (size_t at = 0; at < count; at++) {
        qp->wr_flags = at + 1 == count ? IBV_SEND_SIGNALED : 0;
        ibv_wr_rdma_write(qp, burst[at].rkey, burst[at].to);
        if (is_inline)
            ibv_wr_set_inline_data(qp, (void *)burst[at].from, burst[at].len);
        else
            ibv_wr_set_sge(qp, burst[at].lkey, burst[at].from, burst[at].len);
    }
    return ibv_wr_complete(qp);
}

MEASURED int measured_pointer(struct ibv_qp_ex *qp, const struct write *burst, size_t count) {
    return post(qp, burst, count, 0);
}

MEASURED int measured_inline(struct ibv_qp_ex *qp, const struct write *burst, size_t count) {
    return post(qp, burst, count, 1);
}

MEASURED int measured_complete(struct ibv_cq_ex *cq) {
    if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) != 0) return -1;
    const int status = cq->status;
    ibv_end_poll(cq);
    return status;
}

static void connect_to_itself(struct ibv_qp *qp) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = qp->qp_num,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}},
    };
    CHECK(ibv_query_gid(qp->context, 1, GID_INDEX, &attr.ah_attr.grh.dgid) == 0);
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    attr.qp_state = IBV_QPS_RTR;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
    attr.qp_state = IBV_QPS_RTS;
    CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}

int main(int argc, char **argv) {
    static uint64_t words[2][BURST];
    CHECK(argc == 3);
    const int is_inline = strcmp(argv[1], "inline") == 0;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    CHECK(devices && *devices && (context = ibv_open_device(*devices)));
    struct ibv_parent_domain_init_attr domains = {
        .pd = ibv_alloc_pd(context),
        .td = ibv_alloc_td(context, &(struct ibv_td_init_attr){0}),
    };
    CHECK(domains.pd && domains.td);
    struct ibv_pd *pd = ibv_alloc_parent_domain(context, &domains);
    struct ibv_mr *mr = ibv_reg_mr(domains.pd, words, sizeof words, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(pd && mr && channel);
    struct ibv_cq_init_attr_ex cq_wanted = {
        .cqe = 128,
        .channel = channel,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
        .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
    };
    struct ibv_cq_ex *cq_ex = ibv_create_cq_ex(context, &cq_wanted);
    CHECK(cq_ex);
    struct ibv_cq *cq = ibv_cq_ex_to_cq(cq_ex);
    struct ibv_qp_init_attr_ex qp_wanted = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 128, .max_send_sge = 1, .max_inline_data = 8},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(context, &qp_wanted);
    CHECK(qp);
    connect_to_itself(qp);

    struct write burst[BURST];
    for (int at = 0; at < BURST; at++)
        burst[at] = (struct write){(uintptr_t)&words[0][at], (uintptr_t)&words[1][at], 8, mr->lkey, mr->rkey};
    for (int round = 1; round <= atoi(argv[2]); round++) {
        for (int at = 0; at < BURST; at++) words[0][at] = round * BURST + at;
        CHECK(ibv_req_notify_cq(cq, 0) == 0);
        CHECK((is_inline ? measured_inline : measured_pointer)(ibv_qp_to_qp_ex(qp), burst, BURST) == 0);
        void *unused;
        CHECK(ibv_get_cq_event(channel, &cq, &unused) == 0);
        ibv_ack_cq_events(cq, 1);
        CHECK(measured_complete(cq_ex) == 0);
        CHECK(memcmp(words[0], words[1], sizeof words[0]) == 0);
    }
    return 0;
}
