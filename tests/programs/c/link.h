/* One end of an RC connection, as a small verbs program would write it. */
#pragma once

#include <infiniband/verbs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <string.h>

#include "check.h"

enum { BUFFER_BYTES = 1000, DEPTH = 64 };

struct end {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *buffer;
	int gid_index;
	union ibv_gid gid;
};

static inline void open_end(struct end *end, int device)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	CHECK(end->context = ibv_open_device(devices[device]));
	ibv_free_device_list(devices);
	CHECK(end->channel = ibv_create_comp_channel(end->context));
	CHECK(end->pd = ibv_alloc_pd(end->context));
	CHECK(end->cq = ibv_create_cq(end->context, 4 * DEPTH, NULL, end->channel, 0));
	CHECK(end->buffer = malloc(BUFFER_BYTES));
	CHECK(end->mr = ibv_reg_mr(end->pd, end->buffer, BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE));
	struct ibv_qp_init_attr wanted = {
		.send_cq = end->cq,
		.recv_cq = end->cq,
		.cap = { DEPTH, DEPTH, 1, 1, 256 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
	CHECK(end->qp = ibv_create_qp(end->pd, &wanted));
	OK(ibv_query_gid(end->context, 1, end->gid_index, &end->gid));
}

static inline void close_end(struct end *end)
{
	OK(ibv_destroy_qp(end->qp));
	OK(ibv_dereg_mr(end->mr));
	OK(ibv_destroy_cq(end->cq));
	OK(ibv_dealloc_pd(end->pd));
	OK(ibv_destroy_comp_channel(end->channel));
	OK(ibv_close_device(end->context));
	free(end->buffer);
}

static inline void connect_end(struct end *end, union ibv_gid gid, uint32_t qp_num)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp_num,
		.min_rnr_timer = 12,
		.timeout = 20,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1 },
	};

	to.ah_attr.grh = (struct ibv_global_route){ gid, 0, end->gid_index, 1, 0 };
	OK(ibv_modify_qp(end->qp, &to,
			 IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	OK(ibv_modify_qp(end->qp, &to,
			 IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(end->qp, &to,
			 IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				 IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline void post_receive(struct end *end)
{
	struct ibv_sge sge = { (uintptr_t)end->buffer, BUFFER_BYTES, end->mr->lkey };
	struct ibv_recv_wr request = { .sg_list = &sge, .num_sge = 1 }, *bad;

	OK(ibv_post_recv(end->qp, &request, &bad));
}

static inline void post_send(struct end *end, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)end->buffer, length, end->mr->lkey };
	struct ibv_send_wr request = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;

	request.send_flags = length <= 256 ? IBV_SEND_INLINE : 0;
	OK(ibv_post_send(end->qp, &request, &bad));
}

static inline struct ibv_wc complete(struct end *end)
{
	struct ibv_wc completion;
	int count;

	while (!(count = ibv_poll_cq(end->cq, 1, &completion)))
		sched_yield();
	EQUAL(count, 1);
	EQUAL(completion.status, IBV_WC_SUCCESS);
	return completion;
}

/* Sends one message, and checks what arrives. */
static inline void transfer(struct end *from, struct end *to, uint32_t length)
{
	for (uint32_t i = 0; i < length; i++)
		from->buffer[i] = (char)(i + length);
	post_receive(to);
	post_send(from, length);
	complete(from);
	EQUAL(complete(to).byte_len, length);
	OK(memcmp(from->buffer, to->buffer, length));
}
