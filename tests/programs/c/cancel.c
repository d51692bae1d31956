/* Makes each control verb in a thread that has been cancelled. The verb may finish or be undone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

#include "check.h"

static struct ibv_device *device;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_qp *qp;
static char buffer[64];
static __thread bool cancel_at_write;

/* A cancellation point like glibc's, which the emulator's answer to a command is not. */
ssize_t write(int file, const void *bytes, size_t length)
{
	ssize_t (*next)(int, const void *, size_t) = dlsym(RTLD_NEXT, "write");

	if (cancel_at_write)
		OK(pthread_cancel(pthread_self()));
	pthread_testcancel();
	return next(file, bytes, length);
}

enum step {
	OPEN, QUERY_DEVICE, QUERY_PORT, ALLOC_PD, REG_MR, CREATE_CQ, CREATE_SRQ, QUERY_SRQ, CREATE_QP,
	TO_INIT, QUERY_QP, TO_ERR, TO_RESET, DESTROY_QP, DESTROY_SRQ, DESTROY_CQ, DEREG_MR,
	DEALLOC_PD, CLOSE, STEPS
};

static void take(enum step step)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC
	};
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = 4, .max_sge = 1 } };
	struct ibv_qp_attr to = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct ibv_device_attr limits;
	struct ibv_port_attr port;

	switch (step) {
	case OPEN:
		CHECK(context = ibv_open_device(device));
		break;
	case QUERY_DEVICE:
		OK(ibv_query_device(context, &limits));
		break;
	case QUERY_PORT:
		OK(ibv_query_port(context, 1, &port));
		break;
	case ALLOC_PD:
		CHECK(pd = ibv_alloc_pd(context));
		break;
	case REG_MR:
		CHECK(mr = ibv_reg_mr(pd, buffer, sizeof(buffer), IBV_ACCESS_LOCAL_WRITE));
		break;
	case CREATE_CQ:
		CHECK(cq = ibv_create_cq(context, 16, NULL, NULL, 0));
		break;
	case CREATE_SRQ:
		CHECK(srq = ibv_create_srq(pd, &shared));
		break;
	case QUERY_SRQ:
		OK(ibv_query_srq(srq, &shared.attr));
		break;
	case CREATE_QP:
		CHECK(qp = ibv_create_qp(pd, &wanted));
		break;
	case TO_INIT:
		OK(ibv_modify_qp(qp, &to,
				 IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
		break;
	case QUERY_QP:
		OK(ibv_query_qp(qp, &to, IBV_QP_STATE, &wanted));
		break;
	case TO_ERR:
	case TO_RESET:
		to.qp_state = step == TO_ERR ? IBV_QPS_ERR : IBV_QPS_RESET;
		OK(ibv_modify_qp(qp, &to, IBV_QP_STATE));
		break;
	case DESTROY_QP:
		OK(ibv_destroy_qp(qp));
		break;
	case DESTROY_SRQ:
		OK(ibv_destroy_srq(srq));
		break;
	case DESTROY_CQ:
		OK(ibv_destroy_cq(cq));
		break;
	case DEREG_MR:
		OK(ibv_dereg_mr(mr));
		break;
	case DEALLOC_PD:
		OK(ibv_dealloc_pd(pd));
		break;
	default:
		OK(ibv_close_device(context));
	}
}

struct attempt {
	enum step step;
	bool is_finished;
};

static void *take_cancelled(void *argument)
{
	struct attempt *attempt = argument;

	/* libibverbs opens the device's file before it calls the provider, and would end there. */
	cancel_at_write = true;
	if (attempt->step != OPEN)
		OK(pthread_cancel(pthread_self()));
	take(attempt->step);
	attempt->is_finished = true;
	/* The thread ends here only if the verb left cancellation enabled. */
	OK(pthread_cancel(pthread_self()));
	pthread_testcancel();
	return NULL;
}

static void take_every_step(void)
{
	for (enum step step = 0; step < STEPS; step++) {
		struct attempt attempt = { step, false };
		pthread_t thread;
		void *result;

		fprintf(stderr, "step %d\n", step);
		OK(pthread_create(&thread, NULL, take_cancelled, &attempt));
		OK(pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
		/* A device that is half closed cannot be closed again, and shows as a leak. */
		if (!attempt.is_finished && step != CLOSE)
			take(step);
	}
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	CHECK(devices && (device = devices[0]));
	/* It keeps the emulator's threads alive, and with them their memory. */
	CHECK(ibv_open_device(device));
	take_every_step();
	take_every_step();
	size_t heap_bytes = mallinfo2().uordblks;
	take_every_step();
	EQUAL(mallinfo2().uordblks, heap_bytes);
	return 0;
}
