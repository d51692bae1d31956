/* Preloaded into servers that lose a race of their own on a busy machine, on any provider. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/rdma_cma.h>

/* qperf tells the client its port, and only then listens on it. */
int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address)
{
	__typeof__(rdma_bind_addr) *real_bind = dlsym(RTLD_NEXT, "rdma_bind_addr");
	__typeof__(rdma_listen) *real_listen = dlsym(RTLD_NEXT, "rdma_listen");

	return real_bind(id, address) ? -1 : real_listen(id, 0);
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	(void)id;
	(void)backlog;
	return 0;
}

/* fio's sender gives up if the receiver is ever late with a buffer. A count of 7 has no limit. */
int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *parameters)
{
	__typeof__(rdma_accept) *real_accept = dlsym(RTLD_NEXT, "rdma_accept");

	parameters->rnr_retry_count = 7;
	return real_accept(id, parameters);
}
