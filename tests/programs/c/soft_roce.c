/*
 * Checks every byte and field of every opcode between two devices, each way. The second device
 * should be Soft-RoCE, which shares no code with the provider or the NIC model.
 *
 * usage: soft_roce DEVICE GID_INDEX DEVICE GID_INDEX
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

enum {
	/* Past the 32 MiB that qedr can describe with one level of page lists. */
	REGION_BYTES = 40 << 20,
	/* So that long messages cross from one list to the next. */
	PLACE = (34 << 20) - 4104,
	ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
	      IBV_ACCESS_REMOTE_ATOMIC,
};

struct end {
	bool has_windows;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	unsigned char *data;
	int gid_index;
	union ibv_gid gid;
};

static struct end open_end(const char *name, int gid_index, bool is_large)
{
	struct ibv_device **device = ibv_get_device_list(NULL);
	size_t skipped = is_large ? 0 : PLACE, length = is_large ? REGION_BYTES : 1 << 20;
	struct end end = { .gid_index = gid_index };
	unsigned char *memory = malloc(REGION_BYTES);
	struct ibv_device_attr limits;
	struct ibv_context *context;

	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	CHECK(*device && (context = ibv_open_device(*device)));
	OK(ibv_query_device(context, &limits));
	OK(ibv_query_gid(context, 1, gid_index, &end.gid));
	end.has_windows = limits.max_mw > 0;
	end.data = memory + PLACE;
	CHECK((end.pd = ibv_alloc_pd(context)) && (end.cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
	CHECK(end.mr = ibv_reg_mr(end.pd, memory + skipped, length,
				  ALL | (end.has_windows ? IBV_ACCESS_MW_BIND : 0)));
	CHECK(end.qp = ibv_create_qp(end.pd, &(struct ibv_qp_init_attr){
		.send_cq = end.cq, .recv_cq = end.cq, .cap = { 4, 4, 1, 1, 256 },
		.qp_type = IBV_QPT_RC, .sq_sig_all = 1 }));
	return end;
}

static void connect_end(struct end *end, const struct end *peer)
{
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp->qp_num,
		/* The sequence numbers wrap on the way. */
		.rq_psn = 0xffffe0, .sq_psn = 0xffffe0, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
		.min_rnr_timer = 12, .timeout = 17, .retry_cnt = 7, .rnr_retry = 7,
		.ah_attr = { .grh = { peer->gid, 0x12345, end->gid_index, 9, 0x68 },
			     .is_global = 1, .port_num = 1 },
	};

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

static struct ibv_wc complete(struct end *end)
{
	struct ibv_wc completion;
	int count;

	while (!(count = ibv_poll_cq(end->cq, 1, &completion)))
		usleep(100);
	EQUAL(count, 1);
	EQUAL(completion.status, IBV_WC_SUCCESS);
	return completion;
}

/* The queue is idle each time, so on a FastLinQ an inline request leaves by EDPM. */
static void perform(struct end *end, struct ibv_send_wr request, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)end->data, length, end->mr->lkey };
	struct ibv_send_wr *bad;

	request.sg_list = &sge;
	request.num_sge = length != 0;
	OK(ibv_post_send(end->qp, &request, &bad));
	complete(end);
}

static void post_receive(struct end *end, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)end->data, length, end->mr->lkey };
	struct ibv_recv_wr request = { .sg_list = &sge, .num_sge = 1 }, *bad;

	OK(ibv_post_recv(end->qp, &request, &bad));
}

/* Gives a key that a send may invalidate. */
static uint32_t bind_window(struct end *end)
{
	struct ibv_send_wr bind = { .opcode = IBV_WR_BIND_MW };

	CHECK(bind.bind_mw.mw = ibv_alloc_mw(end->pd, IBV_MW_TYPE_2));
	bind.bind_mw.rkey = ibv_inc_rkey(bind.bind_mw.mw->rkey);
	bind.bind_mw.bind_info =
		(struct ibv_mw_bind_info){ end->mr, (uintptr_t)end->data, 8, IBV_ACCESS_REMOTE_READ };
	perform(end, bind, 0);
	return bind.bind_mw.rkey;
}

static void move_data(struct end *end, struct end *peer, enum ibv_wr_opcode opcode, uint32_t length)
{
	bool has_immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool is_read = opcode == IBV_WR_RDMA_READ, is_received = !is_read && opcode != IBV_WR_RDMA_WRITE;
	unsigned char *from = is_read ? peer->data : end->data, *to = is_read ? end->data : peer->data;
	struct ibv_send_wr request = {
		.opcode = opcode,
		.send_flags = length <= 256 && !is_read ? IBV_SEND_INLINE : 0,
		.imm_data = htonl(0x01020304 + length),
		.wr.rdma = { (uintptr_t)peer->data, peer->mr->rkey },
	};

	printf("%s: opcode %d, %u bytes\n", end->pd->context->device->name, opcode, length);
	if (opcode == IBV_WR_SEND_WITH_INV)
		request.invalidate_rkey = bind_window(peer);
	for (uint32_t i = 0; i < length; i++)
		from[i] = 1 + (i + i / 251 + opcode) % 255;
	memset(to, 0, length + 1);
	if (is_received)
		post_receive(peer, length + 1);
	perform(end, request, length);
	if (is_received) {
		struct ibv_wc received = complete(peer);

		EQUAL(received.byte_len, length);
		EQUAL(!!(received.wc_flags & IBV_WC_WITH_IMM), has_immediate);
		if (has_immediate)
			EQUAL(ntohl(received.imm_data), 0x01020304 + length);
		/* Soft-RoCE sets the kernel's flag for this, which is not IBV_WC_WITH_INV. */
		if (opcode == IBV_WR_SEND_WITH_INV)
			EQUAL(received.invalidated_rkey, request.invalidate_rkey);
	}
	OK(memcmp(from, to, length));
	EQUAL(to[length], 0);
}

static void try_atomic(struct end *end, struct end *peer, enum ibv_wr_opcode opcode,
		       uint64_t compare_add, uint64_t after)
{
	const uint64_t before = 0x0102030405060708, swap = 0x1112131415161718;
	uint64_t *original = (uint64_t *)end->data, *target = (uint64_t *)peer->data;

	*target = before;
	perform(end, (struct ibv_send_wr){
		.opcode = opcode,
		.wr.atomic = { (uintptr_t)target, compare_add, swap, peer->mr->rkey } }, 8);
	EQUAL(*original, before);
	EQUAL(*target, after);
}

static void try_all(struct end *end, struct end *peer)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_SEND_WITH_INV,
		IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
	};
	static const uint32_t lengths[] = { 1, 10, 256, 1025, 40000 };

	for (size_t i = 0; i < sizeof(opcodes) / sizeof(*opcodes); i++)
		for (size_t j = 0; j < sizeof(lengths) / sizeof(*lengths); j++)
			if (opcodes[i] != IBV_WR_SEND_WITH_INV || peer->has_windows)
				move_data(end, peer, opcodes[i], lengths[j]);
	try_atomic(end, peer, IBV_WR_ATOMIC_FETCH_AND_ADD, 0x1ff, 0x0102030405060907);
	try_atomic(end, peer, IBV_WR_ATOMIC_CMP_AND_SWP, 0x0102030405060708, 0x1112131415161718);
	try_atomic(end, peer, IBV_WR_ATOMIC_CMP_AND_SWP, 0x0807060504030201, 0x0102030405060708);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 5);
	struct end a = open_end(argv[1], atoi(argv[2]), true);
	struct end b = open_end(argv[3], atoi(argv[4]), false);

	connect_end(&a, &b);
	connect_end(&b, &a);
	try_all(&a, &b);
	try_all(&b, &a);
	return 0;
}
