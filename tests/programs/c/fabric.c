/*
 * One-sided operations through libfabric's verbs provider.
 *
 * Usage: fabric          be the target
 *        fabric ADDRESS  be the initiator
 *
 * Run it with FI_MR_CACHE_MAX_COUNT=0: libfabric's cache gives every region every right.
 */
#include <string.h>

#include <infiniband/verbs.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include "check.h"

#define PORT "7000"
#define WAIT_MS 60000

#define GREETING "written by the initiator, in one doorbell burst"
#define ANSWER "read from the target"
#define COUNTER 0x01020304fffffffeULL
#define ADDEND 0x1000000000000005ULL
#define SWAPPED 0xf1e2d3c4b5a69788ULL
#define GUARDED 0x1122334455667788ULL

/* Each end has one of these. */
static struct {
	char inbox[64];
	char outbox[64];
	uint64_t counter;
} memory;

/* The target lets this be read, and no more. */
static uint64_t guarded = GUARDED;

/* The private data of the target's acceptance. */
struct regions {
	uint64_t memory, memory_key, guarded, guarded_key;
};

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *events;
static struct fid_cq *completions;
static struct fid_ep *endpoint;

static struct fi_info *open_fabric(const char *address, uint64_t flags)
{
	struct fi_info *hints = fi_allocinfo(), *info;

	hints->caps = FI_MSG | FI_RMA | FI_ATOMIC;
	hints->mode = FI_RX_CQ_DATA;
	hints->ep_attr->type = FI_EP_MSG;
	hints->fabric_attr->prov_name = strdup("verbs");
	hints->domain_attr->mr_mode =
		FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	OK(fi_getinfo(FI_VERSION(1, 11), address, PORT, flags, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &events, NULL));
	fi_freeinfo(hints);
	return info;
}

static void open_endpoint(struct fi_info *info)
{
	struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC };

	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_cq_open(domain, &attr, &completions, NULL));
	OK(fi_endpoint(domain, info, &endpoint, NULL));
	OK(fi_ep_bind(endpoint, &events->fid, 0));
	OK(fi_ep_bind(endpoint, &completions->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(endpoint));
}

static struct fid_mr *register_memory(void *start, size_t size, uint64_t access)
{
	struct fid_mr *region;

	OK(fi_mr_reg(domain, start, size, access, 0, 0, 0, &region, NULL));
	return region;
}

/* The result is valid until the next call. */
static struct fi_eq_cm_entry *expect_event(uint32_t expected)
{
	static _Alignas(struct fi_eq_cm_entry) char entry[512];
	uint32_t event;

	CHECK(fi_eq_sread(events, &event, entry, sizeof(entry), WAIT_MS, 0) > 0);
	EQUAL(event, expected);
	return (struct fi_eq_cm_entry *)entry;
}

static void expect_completion(uint64_t flag)
{
	struct fi_cq_msg_entry entry;

	EQUAL(fi_cq_sread(completions, &entry, 1, NULL, WAIT_MS), 1);
	EQUAL(entry.flags & flag, flag);
}

static void target(void)
{
	struct fid_pep *listener;

	strcpy(memory.outbox, ANSWER);
	memory.counter = COUNTER;

	struct fi_info *info = open_fabric(NULL, FI_SOURCE);

	OK(fi_passive_ep(fabric, info, &listener, NULL));
	OK(fi_pep_bind(listener, &events->fid, 0));
	OK(fi_listen(listener));
	open_endpoint(expect_event(FI_CONNREQ)->info);

	struct regions regions = {
		(uintptr_t)&memory,
		fi_mr_key(register_memory(&memory, sizeof(memory), FI_REMOTE_READ | FI_REMOTE_WRITE)),
		(uintptr_t)&guarded,
		fi_mr_key(register_memory(&guarded, sizeof(guarded), FI_RECV | FI_REMOTE_READ)),
	};

	OK(fi_accept(endpoint, &regions, sizeof(regions)));
	expect_event(FI_CONNECTED);
	expect_event(FI_SHUTDOWN);
	OK(strcmp(memory.inbox, GREETING));
	EQUAL(memory.counter, SWAPPED);
	EQUAL(guarded, GUARDED);
}

/* The initiator's view of the target, and the descriptor of its own memory. */
static struct regions remote;
static void *local;

#define REMOTE(field) (remote.memory + offsetof(typeof(memory), field)), remote.memory_key
#define REMOTE_GUARDED remote.guarded, remote.guarded_key

static const char *read_remote(size_t size, uint64_t address, uint64_t key)
{
	memset(memory.inbox, 0xff, sizeof(memory.inbox));
	OK(fi_read(endpoint, memory.inbox, size, local, 0, address, key, NULL));
	expect_completion(FI_READ);
	return memory.inbox;
}

/* libfabric's verbs provider takes the pointer to an atomic's operand as the operand itself. */
#define OPERAND(value) ((void *)(uintptr_t)(value))

static void start_fetch_add(uint64_t addend, uint64_t address, uint64_t key)
{
	OK(fi_fetch_atomic(endpoint, OPERAND(addend), 1, NULL, &memory.counter, local, 0, address,
			   key, FI_UINT64, FI_SUM, NULL));
}

static uint64_t compare_swap(uint64_t compare, uint64_t swap)
{
	OK(fi_compare_atomic(endpoint, OPERAND(swap), 1, NULL, OPERAND(compare), NULL,
			     &memory.counter, local, 0, REMOTE(counter), FI_UINT64, FI_CSWAP, NULL));
	expect_completion(FI_ATOMIC);
	return memory.counter;
}

static void initiator(const char *address)
{
	struct fi_info *info = open_fabric(address, 0);

	open_endpoint(info);
	local = fi_mr_desc(register_memory(&memory, sizeof(memory), FI_READ | FI_WRITE));
	OK(fi_connect(endpoint, info->dest_addr, NULL, 0));
	memcpy(&remote, expect_event(FI_CONNECTED)->data, sizeof(remote));

	OK(fi_inject_write(endpoint, GREETING, sizeof(GREETING), 0, REMOTE(inbox)));
	OK(strcmp(read_remote(sizeof(GREETING), REMOTE(inbox)), GREETING));
	OK(strcmp(read_remote(sizeof(ANSWER), REMOTE(outbox)), ANSWER));

	start_fetch_add(ADDEND, REMOTE(counter));
	expect_completion(FI_ATOMIC);
	EQUAL(memory.counter, COUNTER);
	/* The first comparison fails, and must leave the sum in place for the second. */
	EQUAL(compare_swap(COUNTER, 0), COUNTER + ADDEND);
	EQUAL(compare_swap(COUNTER + ADDEND, SWAPPED), COUNTER + ADDEND);

	/* The key and address are good, so only the missing right can fail the atomic. */
	OK(memcmp(read_remote(sizeof(guarded), REMOTE_GUARDED), &guarded, sizeof(guarded)));
	start_fetch_add(1, REMOTE_GUARDED);

	struct fi_cq_err_entry error = { 0 };

	EQUAL(fi_cq_sread(completions, &error, 1, NULL, WAIT_MS), -FI_EAVAIL);
	CHECK(fi_cq_readerr(completions, &error, 0) > 0);
	EQUAL(error.prov_errno, IBV_WC_REM_ACCESS_ERR);
	EQUAL(memory.counter, COUNTER + ADDEND);
	OK(fi_shutdown(endpoint, 0));
}

int main(int argc, char **argv)
{
	if (argc == 1)
		target();
	else
		initiator(argv[1]);
	return 0;
}
