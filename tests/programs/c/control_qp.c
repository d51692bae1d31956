/* The part of control.c that creates QPs, and takes them through their states. */
#include "control.h"

enum {
	TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
	TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
	TO_RTS = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
		 IBV_QP_MAX_QP_RD_ATOMIC,
};

struct ibv_qp_init_attr small_qp(void)
{
	return (struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4, 5, 2, 3, 0 }
	};
}

struct ibv_qp *new_qp(void)
{
	struct ibv_qp_init_attr wanted = small_qp();
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);

	CHECK(qp);
	return qp;
}

/* Sound values for every attribute, on a path to the other NIC. */
struct ibv_qp_attr attributes(enum ibv_qp_state state, int gid)
{
	struct ibv_qp_attr attr = {
		.qp_state = state, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_READ,
		.path_mtu = IBV_MTU_2048, .dest_qp_num = 0xff1234, .rq_psn = 11, .sq_psn = 22,
		.max_dest_rd_atomic = 3, .max_rd_atomic = 2, .min_rnr_timer = 12, .timeout = 14,
		.retry_cnt = 6, .rnr_retry = 5, .alt_port_num = 1,
		.ah_attr = { .is_global = 1, .port_num = 1, .sl = 3, .static_rate = 2, .dlid = 9,
			     .grh = { .sgid_index = gid, .hop_limit = 9, .traffic_class = 8,
				      .flow_label = 7 } },
	};

	OK(ibv_query_gid(peer, 1, gid, &attr.ah_attr.grh.dgid));
	attr.alt_ah_attr = attr.ah_attr;
	return attr;
}

static int mask_for(enum ibv_qp_state from, enum ibv_qp_state to)
{
	if (to == IBV_QPS_RTS)
		return from == IBV_QPS_RTR ? TO_RTS : IBV_QP_STATE;
	return to == IBV_QPS_INIT ? TO_INIT : to == IBV_QPS_RTR ? TO_RTR : IBV_QP_STATE;
}

int move(struct ibv_qp *qp, enum ibv_qp_state from, enum ibv_qp_state to, int gid)
{
	struct ibv_qp_attr attr = attributes(to, gid);

	return ibv_modify_qp(qp, &attr, mask_for(from, to));
}

struct ibv_qp *qp_in(enum ibv_qp_state state)
{
	struct ibv_qp *qp = new_qp();

	for (unsigned next = IBV_QPS_INIT; next <= state && next <= IBV_QPS_RTS; next++)
		OK(move(qp, next - 1, next, IPV4));
	if (state > IBV_QPS_RTS)
		OK(move(qp, IBV_QPS_RTS, state, IPV4));
	return qp;
}

static int state_of(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	return ibv_query_qp(qp, &attr, IBV_QP_STATE, &init) ? -1 : (int)attr.qp_state;
}

/* A QP in RTS that is its own peer. */
struct ibv_qp *looped_qp(struct ibv_qp_init_attr wanted)
{
	struct ibv_qp *qp = ibv_create_qp(pd, &wanted);

	CHECK(qp);
	for (unsigned next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
		struct ibv_qp_attr attr = attributes(next, IPV4);

		attr.dest_qp_num = qp->qp_num, attr.sq_psn = attr.rq_psn;
		OK(ibv_query_gid(context, 1, IPV4, &attr.ah_attr.grh.dgid));
		OK(ibv_modify_qp(qp, &attr, mask_for(next - 1, next)));
	}
	return qp;
}

void show_qp(struct ibv_qp *qp, int gid)
{
	union ibv_gid given = attributes(0, gid).ah_attr.grh.dgid, zero = {};
	struct ibv_qp_init_attr i = {};
	struct ibv_qp_attr a = {};
	const uint8_t *got = a.ah_attr.grh.dgid.raw;

	printf("ibv_query_qp: %d", ibv_query_qp(qp, &a, (IBV_QP_DEST_QPN << 1) - 1, &i));
	FIELD(a.qp_state), FIELD(a.cur_qp_state), FIELD(a.path_mtu), FIELD(a.path_mig_state);
	FIELD(a.qkey), FIELD(a.rq_psn), FIELD(a.sq_psn), FIELD(a.dest_qp_num);
	FIELD(a.qp_access_flags), FIELD(a.pkey_index), FIELD(a.sq_draining), FIELD(a.port_num);
	FIELD(a.max_rd_atomic), FIELD(a.max_dest_rd_atomic), FIELD(a.min_rnr_timer);
	FIELD(a.timeout), FIELD(a.retry_cnt), FIELD(a.rnr_retry), FIELD(i.sq_sig_all);
	FIELD(a.alt_port_num), FIELD(a.alt_timeout), FIELD(a.alt_ah_attr.is_global);
	FIELD(i.cap.max_send_wr), FIELD(i.cap.max_recv_wr), FIELD(i.cap.max_send_sge);
	FIELD(i.cap.max_recv_sge), FIELD(i.cap.max_inline_data);
	FIELD(a.ah_attr.is_global), FIELD(a.ah_attr.port_num), FIELD(a.ah_attr.sl);
	FIELD(a.ah_attr.dlid), FIELD(a.ah_attr.static_rate), FIELD(a.ah_attr.grh.sgid_index);
	FIELD(a.ah_attr.grh.hop_limit), FIELD(a.ah_attr.grh.traffic_class);
	FIELD(a.ah_attr.grh.flow_label);
	/* Which word of the peer's GID each word is, forwards or backwards. */
	printf(" dgid=");
	for (int word = 0; word < 16; word += 4) {
		const uint8_t back[] = { got[word + 3], got[word + 2], got[word + 1], got[word] };
		const uint8_t *same = given.raw + word, *last = given.raw + 12;

		printf("%s,", !memcmp(got + word, &zero, 4) ? "zero" :
			      !memcmp(got + word, same, 4)  ? "same" :
			      !memcmp(back, same, 4)	    ? "reversed" :
			      !memcmp(back, last, 4)	    ? "last reversed" : "other");
	}
	printf("\n");
}

static void try_qp(struct ibv_qp_init_attr w)
{
	struct ibv_qp *qp;

	printf("type %d of %u %u %u %u %u ", w.qp_type, w.cap.max_send_wr, w.cap.max_recv_wr,
	       w.cap.max_send_sge, w.cap.max_recv_sge, w.cap.max_inline_data);
	if (!(qp = MADE(ibv_create_qp(pd, &w))))
		return;
	FIELD(w.cap.max_send_wr), FIELD(w.cap.max_recv_wr), FIELD(w.cap.max_send_sge);
	FIELD(w.cap.max_recv_sge), FIELD(w.cap.max_inline_data), printf(" ");
	show_qp(qp, IPV4);
	SHOW(qp->qp_num & 0xff0001);
	SHOW(ibv_destroy_qp(qp));
}

void qps(void)
{
	static const struct ibv_qp_cap caps[] = {
		{ 1, 1, 1, 1, 0 }, { 0, 1, 1, 1, 0 }, { 1, 0, 1, 1, 0 }, { 1, 1, 0, 0, 0 },
		{ 32767, 32767, 4, 4, 256 }, { 32768, 1, 1, 1, 0 }, { 1, 32768, 1, 1, 0 },
		{ 1, 1, 5, 1, 0 }, { 1, 1, 1, 5, 0 }, { 1, 1, 1, 1, 257 },
	};
	struct ibv_qp_init_attr wanted = small_qp();

	for (size_t i = 0; i < COUNT(caps); i++)
		wanted.cap = caps[i], try_qp(wanted);
	wanted = small_qp();
	EACH(int, type, 0, 1, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET, IBV_QPT_XRC_SEND, IBV_QPT_DRIVER)
		wanted.qp_type = *type, try_qp(wanted);
	wanted = small_qp();
	wanted.sq_sig_all = 1, try_qp(wanted);
	wanted.srq = new_srq(4, 1, 0), try_qp(wanted);
}

void transitions(void)
{
	static const int states[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS,
				      IBV_QPS_SQD, IBV_QPS_ERR };

	for (size_t from = 0; from < COUNT(states); from++)
		for (int to = IBV_QPS_RESET; to <= IBV_QPS_UNKNOWN; to++) {
			struct ibv_qp *qp = qp_in(states[from]);

			printf("state %d to %d: %d", states[from], to, move(qp, states[from], to, IPV4));
			printf(", now %d", state_of(qp));
			printf(", destroy %d\n", ibv_destroy_qp(qp));
		}
}

/* Each step with each bit of its mask flipped. */
void masks(void)
{
	static const int steps[][2] = {
		{ IBV_QPS_RESET, IBV_QPS_INIT }, { IBV_QPS_INIT, IBV_QPS_INIT },
		{ IBV_QPS_INIT, IBV_QPS_RTR }, { IBV_QPS_RTR, IBV_QPS_RTS },
		{ IBV_QPS_RTS, IBV_QPS_RTS }, { IBV_QPS_RTS, IBV_QPS_SQD },
		{ IBV_QPS_SQD, IBV_QPS_SQD }, { IBV_QPS_RTS, IBV_QPS_ERR },
	};

	for (size_t i = 0; i < COUNT(steps); i++) {
		printf("masks from %d to %d:", steps[i][0], steps[i][1]);
		for (int bit = 0; bit <= 21; bit++) {
			struct ibv_qp_attr attr = attributes(steps[i][1], IPV4);
			struct ibv_qp *qp = qp_in(steps[i][0]);

			attr.cur_qp_state = steps[i][0];
			printf(" %d", ibv_modify_qp(qp, &attr, mask_for(steps[i][0], steps[i][1]) ^ 1 << bit));
			OK(ibv_destroy_qp(qp));
		}
		printf("\n");
	}
}

#define TRY(to, field, ...) \
	EACH(long long, value, __VA_ARGS__) { \
		struct ibv_qp_attr attr = attributes(to, IPV4); \
		attr.field = *value; \
		printf("%s = %lld: ", #field, *value); \
		try_step(&attr); \
	}

static void try_step(struct ibv_qp_attr *attr)
{
	struct ibv_qp *qp = qp_in(attr->qp_state - 1);
	int error = ibv_modify_qp(qp, attr, mask_for(attr->qp_state - 1, attr->qp_state));

	printf("%d ", error);
	show_qp(qp, IPV4);
	OK(ibv_destroy_qp(qp));
}

void values(void)
{
	TRY(IBV_QPS_INIT, port_num, 0, 2)
	TRY(IBV_QPS_INIT, pkey_index, 1)
	TRY(IBV_QPS_INIT, qp_access_flags, 0, IBV_ACCESS_LOCAL_WRITE, REMOTE, 0xffffffff)
	TRY(IBV_QPS_RTR, path_mtu, 0, IBV_MTU_256, IBV_MTU_4096, 6)
	TRY(IBV_QPS_RTR, dest_qp_num, 0, 0xffffff, 0x1000000)
	TRY(IBV_QPS_RTR, rq_psn, 0xffffff, 0x1000001)
	TRY(IBV_QPS_RTR, max_dest_rd_atomic, 0, 64, 65)
	TRY(IBV_QPS_RTR, min_rnr_timer, 31, 32)
	TRY(IBV_QPS_RTR, ah_attr.is_global, 0)
	TRY(IBV_QPS_RTR, ah_attr.port_num, 0, 2)
	TRY(IBV_QPS_RTR, ah_attr.grh.sgid_index, LINK_LOCAL, 4, 127, 128)
	TRY(IBV_QPS_RTR, ah_attr.grh.hop_limit, 0, 255)
	TRY(IBV_QPS_RTR, ah_attr.grh.dgid.raw[12], 10)
	TRY(IBV_QPS_RTS, sq_psn, 0xffffff, 0x1000001)
	TRY(IBV_QPS_RTS, max_rd_atomic, 0, 51, 52)
	TRY(IBV_QPS_RTS, timeout, 0, 31, 32)
	TRY(IBV_QPS_RTS, retry_cnt, 7, 8)
	TRY(IBV_QPS_RTS, rnr_retry, 7, 8)
}

void queries(void)
{
	EACH(int, gid, LINK_LOCAL, 2, IPV4) {
		static const int walk[] = { IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD,
					    IBV_QPS_RTS, IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_INIT };
		struct ibv_qp *qp = new_qp();

		for (size_t i = 1; i < COUNT(walk); i++) {
			printf("GID %d, to state %d: %d ", *gid, walk[i], move(qp, walk[i - 1], walk[i], *gid));
			show_qp(qp, *gid);
		}
		OK(ibv_destroy_qp(qp));
	}
}

void numbers(void)
{
	EACH(int, state, IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_ERR) {
		struct ibv_qp *first = qp_in(*state), *second;

		printf("reset from state %d: %d", *state, move(first, *state, IBV_QPS_RESET, IPV4));
		second = new_qp();
		printf(", the next QP has its number: %d\n", first->qp_num == second->qp_num);
		OK(ibv_destroy_qp(second));
		OK(ibv_destroy_qp(first));
	}
}
