/*
 * Changes what the emulated kernel does with a command, as the variable SHIM says. It sees only
 * commands that go by write(), so the tests use it with `--kernel write-only`.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/qedr-abi.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct command {
	struct ib_uverbs_cmd_hdr header;
	uint64_t response;
};

static bool is_asked(const char *change)
{
	const char *asked = getenv("SHIM");

	return asked && !strcmp(asked, change);
}

/* The first driver in the list wins. */
static bool is_our_provider(void)
{
	const char *drivers = getenv("RDMAV_DRIVERS");

	return drivers && drivers[0] == '/';
}

static bool has_shortcuts(void)
{
	const char *doorbells = getenv("QEDR_RS_DOORBELLS");

	return doorbells && !strcmp(doorbells, "fast");
}

ssize_t write(int file, const void *bytes, size_t length)
{
	ssize_t (*next)(int, const void *, size_t) = dlsym(RTLD_NEXT, "write");
	struct command command = { 0 };

	if (length >= sizeof(command))
		memcpy(&command, bytes, sizeof(command));
	if (!length || command.header.in_words * 4u != length)
		return next(file, bytes, length);

	if (command.header.command == IB_USER_VERBS_CMD_CREATE_SRQ && is_our_provider()) {
		while (is_asked("hang-at-srq") && has_shortcuts())
			pause();
		if (is_asked(has_shortcuts() ? "crash-at-srq" : "crash-at-srq-without-shortcuts") ||
		    is_asked("always-crash-at-srq"))
			raise(SIGKILL);
	}
	if (command.header.command == IB_USER_VERBS_CMD_CREATE_QP && is_our_provider() &&
	    is_asked("crash-at-qp"))
		raise(SIGKILL);

	ssize_t written = next(file, bytes, length);
	char *response = (char *)(uintptr_t)command.response;

	if (written < 0)
		return written;
	if (command.header.command == IB_USER_VERBS_CMD_QUERY_PORT && is_asked("port-down"))
		((struct ib_uverbs_query_port_resp *)response)->state = 1;
	if (command.header.command == IB_USER_VERBS_CMD_GET_CONTEXT && is_asked("dpm-enabled")) {
		struct qedr_alloc_ucontext_resp *qedr =
			(void *)(response + sizeof(struct ib_uverbs_get_context_resp));

		/* The byte was once a truth value, and the sizes came later. */
		qedr->dpm_flags = 1;
		qedr->ldpm_limit_size = 0;
		qedr->edpm_trans_size = 0;
		qedr->edpm_limit_size = 0;
	}
	return written;
}
