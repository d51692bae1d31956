/*
 * UCX between two NICs of one process: an atomic add, a fence, and then a put of a flag. Prints
 * how many flags came before their add, or that UCX refused an operation.
 */
#include <pthread.h>
#include <stdint.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "check.h"

enum { ROUNDS = 2000 };

struct end {
	ucp_context_h context;
	ucp_worker_h worker;
};

static struct end origin, target;
static volatile struct {
	uint64_t sum, flag;
} exposed;
static _Atomic uint64_t rounds_seen;
static int early;

static struct end open_end(const char *devices)
{
	ucp_params_t features = { .field_mask = UCP_PARAM_FIELD_FEATURES,
				  .features = UCP_FEATURE_RMA | UCP_FEATURE_AMO64 };
	ucp_worker_params_t defaults = { 0 };
	ucp_config_t *config;
	struct end end;

	OK(ucp_config_read(NULL, NULL, &config));
	OK(ucp_config_modify(config, "NET_DEVICES", devices));
	OK(ucp_init(&features, config, &end.context));
	OK(ucp_worker_create(end.context, &defaults, &end.worker));
	return end;
}

static void end_if_refused(ucs_status_t status)
{
	if (status >= UCS_OK)
		return;
	printf("refused: %s\n", ucs_status_string(status));
	fflush(stdout);
	_exit(0);
}

static ucs_status_t status_of(ucs_status_ptr_t request)
{
	return UCS_PTR_IS_PTR(request) ? ucp_request_check_status(request) : UCS_PTR_STATUS(request);
}

static void finish(ucs_status_ptr_t request)
{
	while (status_of(request) == UCS_INPROGRESS)
		ucp_worker_progress(origin.worker);
	end_if_refused(status_of(request));
	if (UCS_PTR_IS_PTR(request))
		ucp_request_free(request);
}

static ucp_ep_h connect_ends(ucp_rkey_h *key)
{
	ucp_mem_map_params_t range = { .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
						     UCP_MEM_MAP_PARAM_FIELD_LENGTH,
				       .address = (void *)&exposed,
				       .length = sizeof(exposed) };
	ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS };
	ucp_address_t *address;
	ucp_mem_h memory;
	ucp_ep_h endpoint;
	size_t length;
	void *packed;

	OK(ucp_worker_get_address(target.worker, &address, &length));
	peer.address = address;
	OK(ucp_ep_create(origin.worker, &peer, &endpoint));
	OK(ucp_mem_map(target.context, &range, &memory));
	OK(ucp_rkey_pack(target.context, memory, &packed, &length));
	OK(ucp_ep_rkey_unpack(endpoint, packed, key));
	return endpoint;
}

/* An atomic is a message that this thread must handle, while a put lands by itself. */
static void *serve_target(void *unused)
{
	for (uint64_t round = 1; round <= ROUNDS; round++) {
		while (exposed.flag != round) {
			ucp_worker_progress(target.worker);
			usleep(50);
		}
		early += exposed.sum != round;
		while (exposed.sum != round)
			ucp_worker_progress(target.worker);
		rounds_seen = round;
	}
	return unused;
}

int main(void)
{
	ucp_request_param_t plain = { 0 };
	ucp_request_param_t word = { .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
				     .datatype = ucp_dt_make_contig(sizeof(uint64_t)) };
	uint64_t one = 1;
	ucp_rkey_h key;
	pthread_t thread;

	origin = open_end("qedr0:1,lo");
	target = open_end("qedr1:1,lo");
	ucp_ep_h endpoint = connect_ends(&key);
	OK(pthread_create(&thread, NULL, serve_target, NULL));
	finish(ucp_ep_flush_nbx(endpoint, &plain));

	for (uint64_t round = 1; round <= ROUNDS; round++) {
		void *add = ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, &one, 1,
					      (uintptr_t)&exposed.sum, key, &word);
		end_if_refused(ucp_worker_fence(origin.worker));
		void *put = ucp_put_nbx(endpoint, &round, sizeof(round), (uintptr_t)&exposed.flag, key,
					&plain);

		finish(add);
		finish(put);
		while (rounds_seen != round) {
			ucp_worker_progress(origin.worker);
			usleep(50);
		}
	}
	OK(pthread_join(thread, NULL));
	printf("%d early\n", early);
	return 0;
}
