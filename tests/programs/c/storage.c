/*
 * The verbs of an NVMe over Fabrics target and its initiator, in the pattern of SPDK's.
 *
 *	storage [QUEUES]
 *
 * The target is on qedr0 and the initiator on qedr1. Each has one CQ of 4,096, which it doubles
 * before it creates a QP that would not fit. Every queue then reads blocks at its full depth, and
 * the target answers each read with one list: a write of the data, and a send of the response.
 */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum { MOST_QUEUES = 32, DEPTH = 128, BLOCK_BYTES = 512, FIRST_CQ_DEPTH = 4096, ROUNDS = 2 };
enum { PATIENCE_SECONDS = 300 };

/* A command, or the response that repeats it. */
struct capsule {
	uint64_t address;
	uint32_t key, slot, block;
};

/* What one command in flight needs. */
struct slot {
	struct capsule received, sent;
	uint32_t data[BLOCK_BYTES / 4];
};

struct side {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_qp *qps[MOST_QUEUES];
	struct slot slots[MOST_QUEUES * DEPTH];
	/* The depth that was last asked for, and how much of it the QPs could fill. */
	int cq_depth, cq_needed;
	int gid_index;
	union ibv_gid gid;
};

static struct side target, initiator;

static bool is_ipv4_roce_v2(const struct ibv_gid_entry *entry)
{
	static const uint8_t prefix[12] = { [10] = 0xff, [11] = 0xff };

	return entry->gid_type == IBV_GID_TYPE_ROCE_V2 && !memcmp(entry->gid.raw, prefix, 12);
}

static void open_side(struct side *side, const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_gid_entry entry;

	for (int i = 0; devices && devices[i]; i++)
		if (!strcmp(ibv_get_device_name(devices[i]), name))
			side->context = ibv_open_device(devices[i]);
	CHECK(side->context);
	ibv_free_device_list(devices);
	while (ibv_query_gid_ex(side->context, 1, side->gid_index, &entry, 0) ||
	       !is_ipv4_roce_v2(&entry))
		CHECK(++side->gid_index < 128);
	side->gid = entry.gid;
	side->cq_depth = FIRST_CQ_DEPTH;
	CHECK(side->pd = ibv_alloc_pd(side->context));
	CHECK(side->cq = ibv_create_cq(side->context, side->cq_depth, NULL, NULL, 0));
	CHECK(side->mr = ibv_reg_mr(side->pd, side->slots, sizeof(side->slots),
				    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
}

static void close_side(struct side *side, int queues)
{
	for (int queue = 0; queue < queues; queue++)
		OK(ibv_destroy_qp(side->qps[queue]));
	OK(ibv_destroy_cq(side->cq));
	OK(ibv_dereg_mr(side->mr));
	OK(ibv_dealloc_pd(side->pd));
	OK(ibv_close_device(side->context));
}

static void create_qp(struct side *side, int queue, int sends)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = side->cq,
		.recv_cq = side->cq,
		.cap = { .max_send_wr = sends, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
	};

	side->cq_needed += sends + DEPTH;
	if (side->cq_needed > side->cq_depth) {
		side->cq_depth *= 2;
		OK(ibv_resize_cq(side->cq, side->cq_depth));
		CHECK(side->cq->cqe >= side->cq_depth);
	}
	CHECK(side->qps[queue] = ibv_create_qp(side->pd, &wanted));
}

static void connect_qp(struct side *side, struct side *peer, int queue)
{
	struct ibv_qp *qp = side->qps[queue];
	struct ibv_qp_attr to = {
		.qp_state = IBV_QPS_INIT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qps[queue]->qp_num,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = { .grh = { peer->gid, 0, side->gid_index, 1, 0 }, .is_global = 1, .port_num = 1 },
	};

	OK(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	OK(ibv_modify_qp(qp, &to,
			 IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(qp, &to,
			 IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				 IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct ibv_sge piece(struct side *side, void *start, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)start, length, side->mr->lkey };
}

static void post_receive(struct side *side, uint32_t slot)
{
	struct ibv_sge sge = piece(side, &side->slots[slot].received, sizeof(struct capsule));
	struct ibv_recv_wr request = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

	OK(ibv_post_recv(side->qps[slot / DEPTH], &request, &bad));
}

/* Sends a slot's capsule, in one list with `first` if there is one. */
static void post_capsule(struct side *side, uint32_t slot, struct ibv_send_wr *first)
{
	struct ibv_sge sge = piece(side, &side->slots[slot].sent, sizeof(struct capsule));
	struct ibv_send_wr *bad, send = {
		.wr_id = slot,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
	};

	if (first)
		first->next = &send;
	OK(ibv_post_send(side->qps[slot / DEPTH], first ? first : &send, &bad));
}

static uint32_t word_of(uint32_t block, uint32_t index)
{
	return block * BLOCK_BYTES + index + 1;
}

static void ask(uint32_t slot, uint32_t block)
{
	struct slot *own = &initiator.slots[slot];

	own->sent = (struct capsule){ (uintptr_t)own->data, initiator.mr->rkey, slot, block };
	post_capsule(&initiator, slot, NULL);
}

static void answer(uint32_t slot)
{
	struct slot *own = &target.slots[slot];
	struct ibv_sge sge = piece(&target, own->data, BLOCK_BYTES);
	struct ibv_send_wr write = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.wr.rdma = { own->received.address, own->received.key },
	};

	for (uint32_t i = 0; i < BLOCK_BYTES / 4; i++)
		own->data[i] = word_of(own->received.block, i);
	own->sent = own->received;
	post_capsule(&target, slot, &write);
}

static void check_answer(uint32_t slot)
{
	struct capsule *response = &initiator.slots[slot].received;
	struct slot *asker = &initiator.slots[slot];

	/* A queue's commands are answered in order. */
	EQUAL(response->slot, slot);
	EQUAL(response->block, asker->sent.block);
	for (uint32_t i = 0; i < BLOCK_BYTES / 4; i++)
		EQUAL(asker->data[i], word_of(response->block, i));
}

/* Polls once, and returns the number of completions. */
static int serve(struct side *side, void (*on_receive)(uint32_t slot))
{
	struct ibv_wc completions[32];
	int count = ibv_poll_cq(side->cq, 32, completions);

	CHECK(count >= 0);
	for (struct ibv_wc *it = completions; it < completions + count; it++) {
		EQUAL(it->status, IBV_WC_SUCCESS);
		EQUAL(it->qp_num, side->qps[it->wr_id / DEPTH]->qp_num);
		if (it->opcode == IBV_WC_RECV)
			on_receive(it->wr_id);
	}
	return count;
}

/* Reads a block for each of the slots from `first` to before `end`. */
static void read_blocks(uint32_t first, uint32_t end)
{
	static uint32_t next_block;
	time_t deadline = time(NULL) + PATIENCE_SECONDS;
	/* Each side has a send and a receive for each read. */
	int awaited = 4 * (end - first);

	for (uint32_t slot = first; slot < end; slot++) {
		post_receive(&target, slot);
		post_receive(&initiator, slot);
		ask(slot, next_block++);
	}
	while (awaited > 0) {
		int count = serve(&target, answer) + serve(&initiator, check_answer);

		awaited -= count;
		CHECK(time(NULL) < deadline);
		/* An emulated NIC needs the processor too. */
		if (!count)
			usleep(50);
	}
	EQUAL(awaited, 0);
}

int main(int count, char **arguments)
{
	int queues = count > 1 ? atoi(arguments[1]) : MOST_QUEUES;

	CHECK(queues >= 1 && queues <= MOST_QUEUES);
	open_side(&target, "qedr0");
	open_side(&initiator, "qedr1");
	for (int queue = 0; queue < queues; queue++) {
		create_qp(&target, queue, 2 * DEPTH);
		create_qp(&initiator, queue, DEPTH);
		connect_qp(&target, &initiator, queue);
		connect_qp(&initiator, &target, queue);
		read_blocks(queue * DEPTH, queue * DEPTH + 1);
	}
	for (int round = 0; round < ROUNDS; round++)
		read_blocks(0, queues * DEPTH);
	printf("%d queues, a CQ of %d\n", queues, target.cq_depth);
	close_side(&target, queues);
	close_side(&initiator, queues);
	return 0;
}
