/*
 * Cancels a busy poller asynchronously, at each of the provider's instructions in turn. The thread
 * must end without aborting the process, and its queues can then be destroyed. A new QP on its CQs
 * may be refused, but the call must return.
 *
 * A cancellation unwinds the thread, which Rust allows through few frames. So this test steps
 * through the poll by itself, as tests/src/stepping.rs does for the others.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <ucontext.h>

#include "link.h"

/* A destroy waits about a second for a lock that is stuck, so only some are tried, side by side. */
enum { DESTROY_EVERY = 24, MOST_DESTROYS = 100, TRAP_FLAG = 1 << 8 };

static struct end end;
static void *provider;
static int instructions_left;

static void *library_of(void *code)
{
	Dl_info found;

	return dladdr(code, &found) ? found.dli_fbase : NULL;
}

static void before_instruction(int signal, siginfo_t *details, void *context)
{
	greg_t next = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];

	(void)signal, (void)details;
	if (library_of((void *)next) == provider && !instructions_left--)
		pthread_cancel(pthread_self());
}

/* A QP that has sent itself a message, so that each of its two CQs has a completion waiting. */
static struct ibv_qp *qp_with_completions(void)
{
	struct ibv_qp_init_attr wanted = {
		.cap = { 1, 1, 1, 1, 8 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1
	};
	struct ibv_cq **cqs[] = { &wanted.send_cq, &wanted.recv_cq }, *woken;
	void *unused;

	for (int i = 0; i < 2; i++) {
		CHECK(*cqs[i] = ibv_create_cq(end.context, 1, NULL, end.channel, 0));
		OK(ibv_req_notify_cq(*cqs[i], 0));
	}
	CHECK(end.qp = ibv_create_qp(end.pd, &wanted));
	connect_end(&end, end.gid, end.qp->qp_num);
	post_receive(&end);
	post_send(&end, 8);
	for (int i = 0; i < 2; i++) {
		OK(ibv_get_cq_event(end.channel, &woken, &unused));
		ibv_ack_cq_events(woken, 1);
	}
	return end.qp;
}

/* Polls a send's completion, a receive's, and an empty CQ. */
static void *poll_stepwise(void *argument)
{
	struct ibv_qp *qp = argument;
	struct ibv_wc completions[2];
	int counts[3];

	OK(pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL));
	__builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | TRAP_FLAG);
	for (int i = 0; i < 3; i++)
		counts[i] = ibv_poll_cq(i ? qp->recv_cq : qp->send_cq, 2, completions);
	__builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() & ~TRAP_FLAG);
	CHECK(counts[0] == 1 && counts[1] == 1 && counts[2] == 0);
	return NULL;
}

static void try_another_qp(struct ibv_qp *old)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = old->send_cq, .recv_cq = old->recv_cq,
		.cap = { 1, 1, 1, 1, 8 }, .qp_type = IBV_QPT_RC
	};
	struct ibv_qp *qp = ibv_create_qp(end.pd, &wanted);

	CHECK(qp ? !ibv_destroy_qp(qp) : errno == EDEADLK);
}

static void *destroy_queues(void *argument)
{
	struct ibv_qp *qp = argument;
	struct ibv_cq *send_cq = qp->send_cq, *recv_cq = qp->recv_cq;

	OK(ibv_destroy_qp(qp));
	OK(ibv_destroy_cq(send_cq));
	OK(ibv_destroy_cq(recv_cq));
	return NULL;
}

int main(void)
{
	struct sigaction stepper = { .sa_sigaction = before_instruction, .sa_flags = SA_SIGINFO };
	pthread_t poller, destroyers[MOST_DESTROYS];
	void *result = PTHREAD_CANCELED;
	int destroys = 0;

	open_end(&end, 0);
	CHECK(provider = library_of(end.context->ops.poll_cq));
	OK(sigaction(SIGTRAP, &stepper, NULL));
	for (int instructions = 0; result == PTHREAD_CANCELED; instructions++) {
		struct ibv_qp *qp = qp_with_completions();

		fprintf(stderr, "after %d instructions\n", instructions);
		instructions_left = instructions;
		OK(pthread_create(&poller, NULL, poll_stepwise, qp));
		OK(pthread_join(poller, &result));
		if (instructions % DESTROY_EVERY == 0) {
			CHECK(destroys < MOST_DESTROYS);
			/* A new thread could get the poller's stack, and would then not wait at all. */
			if (destroys % 3 == 2)
				try_another_qp(qp);
			OK(pthread_create(&destroyers[destroys++], NULL, destroy_queues, qp));
		}
	}
	CHECK(destroys > 2);
	while (destroys--)
		OK(pthread_join(destroyers[destroys], NULL));
	return 0;
}
