/* Things that verbs programs do, chosen by name. Each needs two NICs. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "link.h"

static struct end a, b;

static void set_up(void)
{
	open_end(&a, 0);
	open_end(&b, 1);
	connect_end(&a, b.gid, b.qp->qp_num);
	connect_end(&b, a.gid, a.qp->qp_num);
}

static void traffic(void)
{
	for (uint32_t length = 0; length <= BUFFER_BYTES; length += length < 300 ? 7 : 233)
		transfer(&a, &b, length);
}

static void tear_down(void)
{
	close_end(&a);
	close_end(&b);
	a = b = (struct end){ 0 };
}

static void plain(void)
{
	set_up();
	/* A NIC sends what is there, initialised or not. */
	post_receive(&b);
	post_send(&a, BUFFER_BYTES);
	complete(&a);
	complete(&b);
	traffic();
	tear_down();
}

static void on_threads(void *(*work)(void *), int count, size_t stack_bytes)
{
	pthread_t threads[count];
	pthread_attr_t attributes;

	OK(pthread_attr_init(&attributes));
	OK(pthread_attr_setstacksize(&attributes, stack_bytes));
	for (int i = 0; i < count; i++)
		OK(pthread_create(&threads[i], &attributes, work, NULL));
	for (int i = 0; i < count; i++)
		OK(pthread_join(threads[i], NULL));
}

static void expect_success(pid_t child)
{
	int status;

	EQUAL(waitpid(child, &status, 0), child);
	OK(status);
}

/* Threads */

static void *share_the_queues(void *unused)
{
	for (int i = 0; i < 50; i++) {
		post_receive(&b);
		post_send(&a, i % 2 ? 100 : 500);
		complete(&a);
		complete(&b);
	}
	return unused;
}

static void threads(void)
{
	set_up();
	memset(a.buffer, 1, BUFFER_BYTES);
	on_threads(share_the_queues, 3, 1 << 20);
	tear_down();
}

static void *do_plain(void *unused)
{
	plain();
	return unused;
}

static void small_thread(void)
{
	/* Loading the provider takes more than this on a card too. */
	ibv_free_device_list(ibv_get_device_list(NULL));
	on_threads(do_plain, 1, 16 << 10);
}

static void coroutine(void)
{
	enum { GUARD = 4096, STACK = 8192 };
	char *stack = mmap(NULL, GUARD + STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	ucontext_t caller, callee;

	set_up();
	traffic();
	OK(mprotect(stack + GUARD, STACK, PROT_READ | PROT_WRITE));
	OK(getcontext(&callee));
	callee.uc_stack = (stack_t){ .ss_sp = stack + GUARD, .ss_size = STACK };
	callee.uc_link = &caller;
	makecontext(&callee, traffic, 0);
	OK(swapcontext(&caller, &callee));
}

/* Signals */

static volatile sig_atomic_t handled;

static void transfer_in_handler(int number)
{
	transfer(&a, &b, 300 + number);
	handled++;
}

static void handler_during_malloc(void)
{
	struct itimerval often = { { 0, 2000 }, { 0, 2000 } }, never = { 0 };

	set_up();
	signal(SIGALRM, transfer_in_handler);
	OK(setitimer(ITIMER_REAL, &often, NULL));
	for (size_t size = 0; handled < 100; size = (size + 1237) % 50000) {
		void *volatile block = malloc(size);
		free(block);
	}
	OK(setitimer(ITIMER_REAL, &never, NULL));
}

static void transfer_on_timer(union sigval done)
{
	transfer(&a, &b, 8);
	OK(sem_post(done.sival_ptr));
}

static void blocked_signals(void)
{
	static sem_t done;
	struct sigevent on_thread = { .sigev_notify = SIGEV_THREAD,
				      .sigev_notify_function = transfer_on_timer,
				      .sigev_value.sival_ptr = &done };
	sigset_t all;
	timer_t timer;

	sigfillset(&all);
	OK(sigprocmask(SIG_SETMASK, &all, NULL));
	set_up();
	traffic();
	CHECK(!ibv_reg_mr(a.pd, (void *)4096, 4096, 0));
	OK(sigprocmask(SIG_SETMASK, NULL, &all));
	CHECK(sigismember(&all, SIGBUS) && sigismember(&all, SIGSEGV));

	signal(SIGUSR1, transfer_in_handler);
	OK(raise(SIGUSR1));
	sigdelset(&all, SIGUSR1);
	sigsuspend(&all);
	EQUAL(handled, 1);

	OK(sem_init(&done, 0, 0));
	OK(timer_create(CLOCK_MONOTONIC, &on_thread, &timer));
	OK(timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 1 }, NULL));
	OK(sem_wait(&done));
}

static void map_the_page(int number, siginfo_t *fault, void *context)
{
	(void)context;
	handled = number;
	mmap(fault->si_addr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static void own_fault_handlers(void)
{
	static char stack[1 << 14];
	struct sigaction action = { .sa_sigaction = map_the_page,
				    .sa_flags = SA_SIGINFO | SA_ONSTACK };
	volatile char *hidden = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	volatile char *past_end = mmap(NULL, 1, PROT_READ, MAP_SHARED, memfd_create("", 0), 0);

	OK(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL));
	OK(sigaction(SIGSEGV, &action, NULL));
	set_up();
	OK(sigaction(SIGBUS, &action, NULL));
	traffic();
	EQUAL(handled, 0);
	OK(*hidden);
	EQUAL(handled, SIGSEGV);
	OK(*past_end);
	EQUAL(handled, SIGBUS);
	traffic();
}

/* Processes */

static void fork_and_exec(void)
{
	OK(ibv_fork_init());
	set_up();
	/* A registered page also holds whatever was allocated beside the buffer. */
	FILE *neighbour = fopen("/dev/null", "r");
	struct ibv_mr *mr = ibv_reg_mr(a.pd, neighbour, 1, 0);
	traffic();
	pid_t child = fork();
	if (!child)
		_exit(execlp("true", "true", NULL));
	expect_success(child);
	OK(system("true"));
	traffic();
	OK(ibv_dereg_mr(mr));
}

static void verbs_in_child(void)
{
	plain();
	pid_t child = fork();
	if (!child) {
		plain();
		_exit(0);
	}
	expect_success(child);
}

static void descriptors(void)
{
	struct ibv_cq *cq;
	void *cq_context;

	set_up();
	int original = b.channel->fd;
	b.channel->fd = fcntl(dup(original), F_DUPFD_CLOEXEC, 100);
	OK(ibv_req_notify_cq(b.cq, 0));
	transfer(&a, &b, 8);
	OK(ibv_get_cq_event(b.channel, &cq, &cq_context));
	CHECK(cq == b.cq);

	/* The number of a device's descriptor comes to mean something else. */
	EQUAL(dup2(open("/dev/null", O_WRONLY), original), original);
	EQUAL(write(original, "x", 1), 1);
	pid_t child = fork();
	if (!child) {
		closefrom(3);
		for (int i = 0; i < 30; i++)
			EQUAL(write(open("/dev/null", O_WRONLY), "x", 1), 1);
		_exit(0);
	}
	expect_success(child);
}

/* Each process holds a QP on qedr0, and sends on it, while all the others hold theirs. */
static void crowd(void)
{
	enum { PROCESSES = 150 };
	int done[2], leave[2];
	char byte = 0;

	OK(pipe(leave));
	for (int i = 0; i < PROCESSES; i++) {
		OK(pipe(done));
		if (!fork()) {
			close(leave[1]);
			set_up();
			transfer(&a, &b, 8);
			EQUAL(write(done[1], &byte, 1), 1);
			_exit(read(leave[0], &byte, 1));
		}
		close(done[1]);
		EQUAL(read(done[0], &byte, 1), 1);
		close(done[0]);
	}
	/* The last packets go between two processes that both came late. */
	int to_child[2], to_parent[2];
	OK(pipe(to_child) || pipe(to_parent));
	pid_t child = fork();
	open_end(&a, 0);
	uint32_t peer;
	EQUAL(write((child ? to_child : to_parent)[1], &a.qp->qp_num, sizeof(peer)), sizeof(peer));
	EQUAL(read((child ? to_parent : to_child)[0], &peer, sizeof(peer)), sizeof(peer));
	connect_end(&a, a.gid, peer);
	post_receive(&a);
	post_send(&a, 8);
	complete(&a);
	complete(&a);
	if (!child)
		_exit(0);
	expect_success(child);
	close(leave[1]);
	while (wait(NULL) > 0)
		;
}

/* Finding devices */

static void first_line(const char *path, char *line, int room)
{
	FILE *file = fopen(path, "r");

	CHECK(file && fgets(line, room, file));
	line[strcspn(line, "\n")] = 0;
	OK(fclose(file));
}

/* The last entry that is RoCE v2 and IPv4 and has an interface, by sysfs and by the verbs alike. */
static int pick_gid(int device)
{
	struct end end = { 0 };
	struct ibv_gid_entry table[128];
	char path[PATH_MAX], line[64], name[IF_NAMESIZE];
	int picked = -1;

	open_end(&end, device);
	ssize_t count = ibv_query_gid_table(end.context, table, 128, 0);
	CHECK(count > 1);
	for (struct ibv_gid_entry *entry = table; entry < table + count; entry++) {
		const char *format = "/sys/class/infiniband/%s/ports/1/gid_attrs/%s/%u";
		int is_v2 = entry->gid_type == IBV_GID_TYPE_ROCE_V2;
		struct in6_addr address;

		sprintf(path, format, end.context->device->name, "types", entry->gid_index);
		first_line(path, line, sizeof(line));
		OK(strcmp(line, is_v2 ? "RoCE v2" : "IB/RoCE v1"));
		sprintf(path, format, end.context->device->name, "ndevs", entry->gid_index);
		first_line(path, line, sizeof(line));
		CHECK(if_indextoname(entry->ndev_ifindex, name));
		OK(strcmp(line, name));
		memcpy(&address, &entry->gid, sizeof(address));
		if (is_v2 && IN6_IS_ADDR_V4MAPPED(&address))
			picked = entry->gid_index;
	}
	close_end(&end);
	CHECK(picked >= 0);
	return picked;
}

static void picks_its_gid(void)
{
	a.gid_index = pick_gid(0);
	b.gid_index = pick_gid(1);
	plain();
}

static void reads_sysfs(void)
{
	static struct dirent **entries;
	static char *resolved;
	struct stat status;
	static glob_t found;

	OK(glob("/sys/class/infiniband/*/ports/1/gids/0", 0, NULL, &found));
	EQUAL(found.gl_pathc, 2);
	OK(strcmp(found.gl_pathv[1], "/sys/class/infiniband/qedr1/ports/1/gids/0"));
	EQUAL(scandir("/sys//class/./infiniband/", &entries, NULL, alphasort), 4);
	OK(strcmp(entries[2]->d_name, "qedr0"));
	CHECK(resolved = realpath("/sys/class/infiniband/qedr0/device", NULL));
	OK(access("/sys/class/infiniband_verbs/uverbs1/ibdev", R_OK));
	OK(fstatat(open("/sys/class", O_RDONLY), "infiniband/qedr0", &status, 0));
	CHECK(S_ISDIR(status.st_mode));
	OK(lstat("/dev/infiniband/uverbs1", &status));
	CHECK(S_ISCHR(status.st_mode));
	CHECK(access("/sys/class/infiniband/qedr2", F_OK) && errno == ENOENT);
	CHECK(access("/dev/infiniband/uverbs2", F_OK) && errno == ENOENT);
	plain();
}

/* Bugs, for the tools to find */

static void use_after_free(void)
{
	set_up();
	traffic();
	char *volatile buffer = a.buffer;
	tear_down();
	buffer[3] = 1;
}

static void leak(void)
{
	plain();
	for (int i = 0; i < 10; i++)
		CHECK(strdup("leaked"));
}

static void null_pointer(void)
{
	plain();
	a.buffer[0] = 1;
}

static int unguarded;

/* The doorbells between the writes must not make them look ordered. */
static void *count_and_post(void *unused)
{
	for (int i = 0; i < 10; i++) {
		unguarded++;
		post_receive(&b);
		usleep(1000);
	}
	return unused;
}

static void data_race(void)
{
	set_up();
	on_threads(count_and_post, 2, 1 << 20);
}

static void allocate(int number)
{
	void *volatile block = malloc(number);
	free(block);
}

static void malloc_in_handler(void)
{
	plain();
	signal(SIGUSR1, allocate);
	OK(raise(SIGUSR1));
}

static void overrun_the_cq(void)
{
	set_up();
	struct ibv_qp_init_attr wanted = { .cap = { 2000, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };
	CHECK(wanted.send_cq = wanted.recv_cq = ibv_create_cq(a.context, 1, NULL, NULL, 0));
	wanted.sq_sig_all = 1;
	CHECK(a.qp = ibv_create_qp(a.pd, &wanted));
	open_end(&b, 1);
	connect_end(&a, b.gid, b.qp->qp_num);
	connect_end(&b, a.gid, a.qp->qp_num);
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND }, *bad;
	struct ibv_wc completion;
	for (int i = 0; i < 2000; i++) {
		if (i < DEPTH || ibv_poll_cq(b.cq, 1, &completion))
			post_receive(&b);
		ibv_post_send(a.qp, &request, &bad);
	}
}

int main(int count, char **arguments)
{
#define HABIT(name) { #name, name }
	static const struct {
		const char *name;
		void (*run)(void);
	} habits[] = {
		HABIT(plain),
		HABIT(threads),
		HABIT(small_thread),
		HABIT(coroutine),
		HABIT(handler_during_malloc),
		HABIT(blocked_signals),
		HABIT(own_fault_handlers),
		HABIT(fork_and_exec),
		HABIT(verbs_in_child),
		HABIT(descriptors),
		HABIT(crowd),
		HABIT(picks_its_gid),
		HABIT(reads_sysfs),
		HABIT(use_after_free),
		HABIT(leak),
		HABIT(null_pointer),
		HABIT(data_race),
		HABIT(malloc_in_handler),
		HABIT(overrun_the_cq),
	};

	EQUAL(count, 2);
	for (size_t i = 0; i < sizeof(habits) / sizeof(*habits); i++) {
		if (!strcmp(arguments[1], habits[i].name)) {
			habits[i].run();
			puts("finished");
			return 0;
		}
	}
	CHECK(!"a known habit");
}
