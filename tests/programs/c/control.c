/*
 * Tries every control verb at its edges, and prints what it gets. It prints no address, key or
 * other number that the machine may choose, so every host of qedr0 and qedr1 should print the same.
 * Its arguments, if any, name the groups of trials to run.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control.h"

enum { UNKNOWN_HANDLE = 9999 };

struct ibv_context *context, *peer;
struct ibv_pd *pd;
struct ibv_cq *cq;

void *made(const char *call, void *object)
{
	printf("%s: %s %d\n", call, object ? "made" : "refused", object ? 0 : errno);
	return object;
}

static struct ibv_context *open_device(const char *name)
{
	for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			return ibv_open_device(*device);
	return NULL;
}

char *pages(size_t count, int rights)
{
	char *start = mmap(NULL, count * PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(start != MAP_FAILED);
	return start;
}

struct ibv_srq *new_srq(uint32_t depth, uint32_t sges, uint32_t limit)
{
	return ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { depth, sges, limit } });
}

static struct ibv_xrcd *open_xrcd(int file, int flags)
{
	return ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, file, flags });
}

static struct ibv_qp *new_target(struct ibv_xrcd *xrcd)
{
	return ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd });
}

static void device(void)
{
	struct ibv_device_attr_ex ex;
	struct ibv_device_attr d;

	SHOW(ibv_query_device(context, &d));
	printf("fw_ver=%s", d.fw_ver);
	FIELD(d.max_mr_size), FIELD(d.page_size_cap), FIELD(d.vendor_id), FIELD(d.vendor_part_id);
	FIELD(d.hw_ver), FIELD(d.max_qp), FIELD(d.max_qp_wr), FIELD(d.device_cap_flags);
	FIELD(d.max_sge), FIELD(d.max_sge_rd), FIELD(d.max_cq), FIELD(d.max_cqe), FIELD(d.max_mr);
	FIELD(d.max_pd), FIELD(d.max_qp_rd_atom), FIELD(d.max_res_rd_atom), FIELD(d.max_mw);
	FIELD(d.max_qp_init_rd_atom), FIELD(d.atomic_cap), FIELD(d.max_mcast_grp), FIELD(d.max_ah);
	FIELD(d.max_srq), FIELD(d.max_srq_wr), FIELD(d.max_srq_sge), FIELD(d.max_pkeys);
	FIELD(d.local_ca_ack_delay), FIELD(d.phys_port_cnt), printf("\n");
	SHOW(ibv_query_device_ex(context, NULL, &ex));
	FIELD(ex.device_cap_flags_ex), FIELD(ex.odp_caps.general_caps), FIELD(ex.max_dm_size);
	FIELD(ex.completion_timestamp_mask), FIELD(ex.phys_port_cnt_ex), printf("\n");
}

static void ports(void)
{
	struct ibv_gid_entry table[16];
	__be16 pkey = 0;

	EACH(int, port, 0, 1, 2) {
		struct ibv_port_attr p = {};

		printf("ibv_query_port %d: %d", *port, ibv_query_port(context, *port, &p));
		FIELD(p.state), FIELD(p.max_mtu), FIELD(p.active_mtu), FIELD(p.gid_tbl_len);
		FIELD(p.port_cap_flags), FIELD(p.max_msg_sz), FIELD(p.pkey_tbl_len), FIELD(p.lid);
		FIELD(p.max_vl_num), FIELD(p.active_width), FIELD(p.active_speed), FIELD(p.flags);
		FIELD(p.phys_state), FIELD(p.link_layer), FIELD(p.port_cap_flags2), printf("\n");
	}
	/* Entry 0 is the emulator's own. */
	EACH(int, index, 1, 2, 3, 4, 127, 128) {
		struct ibv_gid_entry e = {};

		printf("ibv_query_gid_ex %d: %d", *index, ibv_query_gid_ex(context, 1, *index, &e, 0));
		FIELD(e.gid_index), FIELD(e.port_num), FIELD(e.gid_type), FIELD(e.gid.raw[0]);
		printf(" interface=%d ibv_query_gid: %d\n", e.ndev_ifindex != 0,
		       ibv_query_gid(context, 1, *index, &e.gid));
	}
	SHOW(ibv_query_gid_ex(context, 2, 0, table, 0));
	SHOW(ibv_query_gid_table(context, table, COUNT(table), 0));
	SHOW(ibv_query_gid_table(context, table, 3, 0));
	SHOW(ibv_query_gid_table(context, table, 0, 0));
	SHOW(ibv_query_pkey(context, 1, 0, &pkey));
	SHOW(pkey);
	SHOW(ibv_query_pkey(context, 1, 1, &pkey));
}

static void try_region(const char *what, void *start, size_t length, int access)
{
	struct ibv_mr *mr = (errno = 0, ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access));

	printf("region of %s, access %#x: %d", what, access, mr ? 0 : errno);
	if (mr) {
		printf(" low=%d rkey=%s", mr->lkey & 0xff, !mr->rkey ? "0" : mr->rkey == mr->lkey ? "lkey" : "other");
		printf(" dereg=%d", ibv_dereg_mr(mr));
	}
	printf("\n");
}

static void regions(void)
{
	char *memory = pages(3, PROT_READ | PROT_WRITE), *read_only = pages(1, PROT_READ);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 1, 0);

	EACH(int, access, 0, 1, 2, 3, 4, 8, 9, 15, IBV_ACCESS_MW_BIND, IBV_ACCESS_ZERO_BASED,
	     IBV_ACCESS_ON_DEMAND, IBV_ACCESS_HUGETLB, IBV_ACCESS_RELAXED_ORDERING, 1 << 12, 1 << 30)
		try_region("a page", memory, PAGE, *access);
	EACH(int, access, 0, IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_MW_BIND)
		try_region("read-only memory", read_only, PAGE, *access);
	OK(munmap(memory + 2 * PAGE, PAGE));
	EACH(int, access, 0, IBV_ACCESS_LOCAL_WRITE | REMOTE) {
		try_region("no bytes", memory + 1, 0, *access);
		try_region("no bytes at a page's start", memory, 0, *access);
		try_region("no bytes at NULL", NULL, 0, *access);
		try_region("no bytes of unmapped memory", memory + 2 * PAGE + 1, 0, *access);
		try_region("unmapped memory", memory + 2 * PAGE, 1, *access);
		try_region("one byte too many", memory, 2 * PAGE + 1, *access);
		try_region("NULL", NULL, PAGE, *access);
		try_region("everything", memory, SIZE_MAX, *access);
	}
	MADE(ibv_reg_mr_iova2(pd, memory + 8, 8, 0x1008, 0));
	MADE(ibv_reg_mr_iova2(pd, memory + 8, 8, 0x1000, 0));
	SHOW(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
	SHOW(ibv_dealloc_pd(pd));
}

static void cqs(void)
{
	struct ibv_comp_channel *channel = MADE(ibv_create_comp_channel(context));
	struct ibv_comp_channel not_one = { .context = context, .fd = STDOUT_FILENO };
	struct ibv_cq *other;

	EACH(int, depth, -1, 0, 1, 126, 127, 128, 65536, 8388481) {
		printf("%d ", *depth);
		if ((other = MADE(ibv_create_cq(context, *depth, NULL, NULL, 0))))
			SHOW(other->cqe), SHOW(ibv_destroy_cq(other));
	}
	MADE(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1));
	MADE(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors));
	MADE(ibv_create_cq(context, 1, NULL, NULL, -1));
	MADE(ibv_create_cq(context, 1, NULL, &not_one, 0));
	EACH(int, flags, 0, IBV_CREATE_CQ_ATTR_SINGLE_THREADED, IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) {
		struct ibv_cq_init_attr_ex wanted = {
			.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = *flags
		};

		MADE(ibv_create_cq_ex(context, &wanted));
	}
	other = MADE(ibv_create_cq(context, 1, NULL, channel, 0));
	SHOW(ibv_resize_cq(other, 2));
	SHOW(ibv_resize_cq(other, 1000));
	SHOW(ibv_modify_cq(other, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { 1, 1 } }));
	SHOW(ibv_destroy_comp_channel(channel));
	SHOW(ibv_destroy_cq(other));
	SHOW(ibv_destroy_comp_channel(channel));
	new_qp();
	SHOW(ibv_destroy_cq(cq));
}

void show_srq(struct ibv_srq *srq)
{
	struct ibv_srq_attr a = {};

	printf("ibv_query_srq: %d", ibv_query_srq(srq, &a));
	FIELD(a.max_wr), FIELD(a.max_sge), FIELD(a.srq_limit), printf("\n");
}

static void srqs(void)
{
	static const uint32_t sizes[][3] = { { 0, 1, 0 }, { 1, 0, 0 }, { 8, 1, 4 }, { 8, 1, 9 },
					     { 32767, 4, 0 }, { 32768, 1, 0 }, { 1, 5, 0 } };
	struct ibv_qp_init_attr wanted = small_qp();
	struct ibv_srq *srq;

	for (size_t i = 0; i < COUNT(sizes); i++) {
		printf("%u %u %u ", sizes[i][0], sizes[i][1], sizes[i][2]);
		if ((srq = MADE(new_srq(sizes[i][0], sizes[i][1], sizes[i][2]))))
			show_srq(srq), SHOW(ibv_destroy_srq(srq));
	}
	wanted.srq = srq = new_srq(8, 1, 0);
	EACH(uint32_t, limit, 7, 8, 32767, 0) {
		SHOW(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .srq_limit = *limit }, IBV_SRQ_LIMIT));
		show_srq(srq);
	}
	EACH(int, mask, 0, IBV_SRQ_MAX_WR, 4)
		SHOW(ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = 16 }, *mask));
	MADE(ibv_create_qp(pd, &wanted));
	SHOW(ibv_destroy_srq(srq));
}

static void xrc(void)
{
	int file = memfd_create("xrcd", 0);
	struct ibv_xrcd *xrcd = (MADE(open_xrcd(file, 0)), MADE(open_xrcd(file, O_CREAT)));
	struct ibv_srq_init_attr_ex shared = {
		.attr = { 4, 1, 2 }, .srq_type = IBV_SRQT_XRC, .xrcd = xrcd, .cq = cq, .pd = pd,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_PD,
	};
	struct ibv_srq *srq = MADE(ibv_create_srq_ex(context, &shared));
	struct ibv_qp *qp = MADE(new_target(xrcd));
	struct ibv_qp_open_attr again = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = qp->qp_num, .xrcd = xrcd, .qp_type = IBV_QPT_XRC_RECV,
	};
	uint32_t number;

	MADE(open_xrcd(file, O_CREAT | O_EXCL));
	MADE(open_xrcd(999, O_CREAT));
	MADE(open_xrcd(-1, 0));
	SHOW(ibv_close_xrcd(MADE(open_xrcd(file, 0))));
	SHOW(ibv_get_srq_num(srq, &number));
	show_srq(srq);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		SHOW(move(qp, state - 1, state, IPV4)), show_qp(qp, IPV4);
	MADE(ibv_open_qp(context, &again));
	again.qp_num += 100;
	MADE(ibv_open_qp(context, &again));
	SHOW(ibv_close_xrcd(xrcd));
	SHOW(ibv_destroy_cq(cq));
	SHOW(ibv_destroy_srq(srq));
	SHOW(ibv_destroy_qp(qp));
}

#define WITH_HANDLE(object, call) \
	EACH(uint32_t, wrong, UNKNOWN_HANDLE, spare->handle) { \
		uint32_t right = object->handle; \
		object->handle = *wrong; \
		call; \
		object->handle = right; \
	}

/* Each verb with a handle that names nothing, and with one of another kind. */
static void handles(void)
{
	char *memory = pages(1, PROT_READ | PROT_WRITE);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 1, 0);
	struct ibv_srq *srq = new_srq(4, 1, 0);
	struct ibv_qp_init_attr wanted = small_qp();
	struct ibv_qp *qp = new_qp();
	struct ibv_srq_attr limit = {};
	struct ibv_qp_attr attr;

	{
		struct ibv_mr *spare = mr;

		WITH_HANDLE(pd, MADE(ibv_reg_mr(pd, memory, 1, 0)); MADE(ibv_create_qp(pd, &wanted));
			    MADE(new_srq(4, 1, 0)); SHOW(ibv_dealloc_pd(pd)))
		WITH_HANDLE(cq, MADE(ibv_create_qp(pd, &wanted)); SHOW(ibv_destroy_cq(cq)))
		WITH_HANDLE(srq, SHOW(ibv_query_srq(srq, &limit));
			    SHOW(ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT)); SHOW(ibv_destroy_srq(srq)))
		WITH_HANDLE(qp, SHOW(ibv_query_qp(qp, &attr, IBV_QP_STATE, &wanted));
			    SHOW(move(qp, IBV_QPS_RESET, IBV_QPS_INIT, IPV4)); SHOW(ibv_destroy_qp(qp)))
	}
	{
		struct ibv_pd *spare = pd;

		WITH_HANDLE(mr, SHOW(ibv_dereg_mr(mr)))
	}
}

static void absent(void)
{
	struct ibv_qp_attr attr = attributes(0, IPV4);
	union ibv_gid group = { .raw = { 0xff, 0x0e } };

	MADE(ibv_create_ah(pd, &attr.ah_attr));
	MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 64 }));
	MADE(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0));
	SHOW(ibv_attach_mcast(new_qp(), &group, 0));
}

static void limit_memory(rlim_t bytes)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct none[2] = {};

	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, bytes }));
	OK(syscall(SYS_capset, &header, none));
}

static int pages_left(char *memory)
{
	struct ibv_mr *mr;
	int count = 0;

	while (count < 32 && (mr = ibv_reg_mr(pd, memory, (count + 1) * PAGE, 0)))
		OK(ibv_dereg_mr(mr)), count++;
	return count;
}

static void memlock(void)
{
	char *memory = pages(32, PROT_READ | PROT_WRITE);
	struct ibv_qp_init_attr wanted = small_qp();
	struct ibv_srq *srq;
	struct ibv_qp *qp;

	limit_memory(14 * PAGE + 1);
	SHOW(pages_left(memory));
	qp = new_qp(), SHOW(pages_left(memory));
	srq = new_srq(4, 1, 0), SHOW(pages_left(memory));
	OK(ibv_destroy_qp(qp)), OK(ibv_destroy_srq(srq)), SHOW(pages_left(memory));
	/*
	 * What fails half way must give back what it had pinned. A QP is not tried so, because qedr
	 * then leaks a mapping, and the kernel warns of that.
	 */
	MADE(ibv_reg_mr(pd, memory, (pages_left(memory) - 1) * PAGE, 0));
	MADE(new_srq(4, 1, 0));
	MADE(ibv_reg_mr(pd, memory + 1, PAGE, 0));
	MADE(ibv_reg_mr(pd, memory, 1, 0));
	EACH(rlim_t, bytes, 14 * PAGE, 0) {
		limit_memory(*bytes);
		MADE(ibv_reg_mr(pd, memory, 1, 0));
		MADE(ibv_create_cq(context, 1, NULL, NULL, 0));
		MADE(ibv_create_qp(pd, &wanted));
		MADE(new_srq(4, 1, 0));
		MADE(ibv_alloc_pd(context));
		MADE(new_target(open_xrcd(-1, O_CREAT)));
	}
}

/* Runs first, so that no number has leaked. */
static void first_numbers(void)
{
	struct ibv_qp *first = qp_in(IBV_QPS_INIT), *second = qp_in(IBV_QPS_INIT), *target;

	printf("the first QPs are %#x and %#x\n", first->qp_num, second->qp_num);
	OK(ibv_destroy_qp(first));
	CHECK((target = new_target(open_xrcd(-1, O_CREAT))));
	printf("an XRC target then gets %#x\n", target->qp_num);
}

/* What a daemon can do with the objects that it made before it forked. */
static void inherited(void)
{
	char *memory = pages(32, PROT_READ | PROT_WRITE);
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, 4 * PAGE, 0);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_pd *unused_pd = ibv_alloc_pd(context);
	struct ibv_cq *unused_cq = ibv_create_cq(context, 1, NULL, NULL, 0), *fired;
	struct ibv_qp *qp = qp_in(IBV_QPS_INIT);
	void *cq_context;
	int status;

	CHECK(mr && channel && unused_pd && unused_cq);
	if (fork()) {
		CHECK(wait(&status) > 0);
		OK(status);
		return;
	}
	SHOW(write(context->cmd_fd, memory, 8) < 0 ? errno : 0);
	show_qp(qp, IPV4);
	SHOW(ibv_destroy_qp(qp));
	SHOW(ibv_destroy_cq(unused_cq));
	SHOW(ibv_dealloc_pd(unused_pd));
	limit_memory(14 * PAGE);
	SHOW(pages_left(memory));
	SHOW(ibv_dereg_mr(mr));
	SHOW(pages_left(memory));
	if ((cq = MADE(ibv_create_cq(context, 1, NULL, channel, 0)))) {
		OK(ibv_req_notify_cq(cq, 0));
		send_nothing(looped_qp(small_qp()));
		SHOW(ibv_get_cq_event(channel, &fired, &cq_context));
	}
}

static void xrc_sender(void)
{
	struct ibv_qp_init_attr wanted = small_qp();
	struct ibv_qp *qp;

	wanted.qp_type = IBV_QPT_XRC_SEND;
	CHECK((qp = ibv_create_qp(pd, &wanted)));
	EACH(int, state, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR, IBV_QPS_RESET) {
		printf("an XRC sender to state %d: %d ", *state, move(qp, *state - 1, *state, IPV4));
		show_qp(qp, IPV4);
	}
}

/* In a process of its own, which a provider may crash. With no names given, every group runs. */
static void run(const char *name, void (*group)(void), char **names)
{
	int status, is_named = !*names;

	while (*names)
		is_named |= !strcmp(*names++, name);
	if (!is_named)
		return;
	printf("== %s\n", name);
	if (!fork()) {
		CHECK((context = open_device("qedr0")) && (peer = open_device("qedr1")));
		CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 16, NULL, NULL, 0)));
		group();
		exit(0);
	}
	CHECK(wait(&status) > 0);
	printf("== %s ended with %d\n", name, WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status));
}

int main(int argc __attribute__((unused)), char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	OK(setrlimit(RLIMIT_CORE, &(struct rlimit){}));
#define RUN(group) run(#group, group, argv + 1)
	RUN(first_numbers);
	RUN(device), RUN(ports), RUN(regions), RUN(cqs), RUN(qps), RUN(transitions), RUN(masks);
	RUN(values), RUN(queries), RUN(numbers), RUN(srqs), RUN(xrc), RUN(handles), RUN(absent);
	RUN(memlock), RUN(inherited), RUN(xrc_sender), RUN(completion_events), RUN(second_arming);
	RUN(waits_for_events), RUN(async_events), RUN(answers_after_events), RUN(ports_of_ids);
	RUN(mistakes_with_ids), RUN(connection_events), RUN(connections), RUN(refused_connections);
	return 0;
}
