/*
 * Calls exit() at each of the kernel's commands in turn, as a handler of SIGTERM may when the
 * command returns. An atexit function then uses the verbs, and must not wait for the verb that
 * will never go on.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link.h"

enum { INTERRUPTED = 42 };

static struct end end;
static int commands_left;

int ioctl(int file, unsigned long request, ...)
{
	int (*next)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
	va_list arguments;

	va_start(arguments, request);
	int result = next(file, request, va_arg(arguments, void *));
	va_end(arguments);
	if (commands_left && !--commands_left)
		exit(INTERRUPTED);
	return result;
}

static int move(enum ibv_qp_state state)
{
	return ibv_modify_qp(end.qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

static void create_and_destroy(void)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = end.cq, .recv_cq = end.cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC
	};
	struct ibv_qp *qp = ibv_create_qp(end.pd, &wanted);

	if (!qp || ibv_destroy_qp(qp))
		_exit(1);
}

static void clean_up(void)
{
	struct ibv_qp_init_attr initial;
	struct ibv_qp_attr now;

	commands_left = 0;
	create_and_destroy();
	/* A QP in RESET may not go to ERR, so only the other verbs must succeed. */
	move(IBV_QPS_ERR);
	if (ibv_query_qp(end.qp, &now, IBV_QP_STATE, &initial) || ibv_destroy_qp(end.qp))
		_exit(1);
}

static void work(int commands)
{
	alarm(60);
	open_end(&end, 0);
	OK(atexit(clean_up));
	commands_left = commands;
	create_and_destroy();
	for (int round = 0; round < 2; round++) {
		connect_end(&end, end.gid, end.qp->qp_num);
		OK(move(IBV_QPS_ERR));
		OK(move(IBV_QPS_RESET));
	}
	exit(0);
}

int main(void)
{
	int commands = 0, status;

	do {
		commands++;
		if (!fork())
			work(commands);
		CHECK(wait(&status) > 0 && WIFEXITED(status));
	} while (WEXITSTATUS(status) == INTERRUPTED);
	EQUAL(WEXITSTATUS(status), 0);
	CHECK(commands > 10);
	return 0;
}
