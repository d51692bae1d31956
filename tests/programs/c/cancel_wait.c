/* Cancels threads whose ibv_destroy_qp and ibv_destroy_cq wait for an event to be acknowledged. */
#define _GNU_SOURCE
#include <infiniband/verbs.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

/* The QP and its CQ each have an event that the program has read, and never acknowledges. */
static struct ibv_qp *qp_with_events(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, channel, 0);
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC
	};
	struct ibv_qp_attr to = {
		.port_num = 1, .path_mtu = IBV_MTU_1024,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 }
	};
	struct ibv_send_wr write = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
	struct ibv_send_wr *refused;
	struct ibv_async_event drained;
	struct ibv_qp *qp;
	void *cq_context;

	CHECK(channel && pd && cq && (qp = ibv_create_qp(pd, &wanted)));
	/* The QP is its own peer. */
	OK(ibv_query_gid(context, 1, 0, &to.ah_attr.grh.dgid));
	to.dest_qp_num = qp->qp_num;
	to.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	to.qp_state = IBV_QPS_INIT;
	OK(ibv_modify_qp(qp, &to,
			 IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	to.qp_state = IBV_QPS_RTR;
	OK(ibv_modify_qp(qp, &to,
			 IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			 IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	to.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(qp, &to,
			 IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			 IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
	OK(ibv_req_notify_cq(cq, 0));
	OK(ibv_post_send(qp, &write, &refused));
	OK(ibv_get_cq_event(channel, &cq, &cq_context));
	to.qp_state = IBV_QPS_SQD;
	to.en_sqd_async_notify = 1;
	OK(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	OK(ibv_get_async_event(context, &drained));
	return qp;
}

static void *destroy_qp(void *qp)
{
	ibv_destroy_qp(qp);
	return NULL;
}

static void *destroy_cq(void *cq)
{
	ibv_destroy_cq(cq);
	return NULL;
}

static void cancel(void *(*destroy)(void *), void *object)
{
	struct timespec deadline;
	pthread_t thread;
	void *result;

	OK(pthread_create(&thread, NULL, destroy, object));
	/* Most likely the thread is waiting by then. If not, it must end when it gets there. */
	usleep(100000);
	OK(pthread_cancel(thread));
	OK(clock_gettime(CLOCK_REALTIME, &deadline));
	deadline.tv_sec += 20;
	OK(pthread_timedjoin_np(thread, &result, &deadline));
	CHECK(result == PTHREAD_CANCELED);
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
	struct ibv_qp *qp = qp_with_events(context);
	struct ibv_cq *cq = qp->send_cq;
	struct ibv_pd *pd = qp->pd;

	/* The kernel has destroyed each by the time that it is waited for. */
	cancel(destroy_qp, qp);
	cancel(destroy_cq, cq);
	OK(ibv_dealloc_pd(pd));
	return 0;
}
