/* The part of control.c that raises events, and waits for them as an event loop does. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/time.h>
#include <unistd.h>

#include "control.h"

enum { EVENTS = 5 };

static struct ibv_qp *sender;

/* Sends an empty message to a QP that is its own peer, and polls for both completions. */
void send_nothing(struct ibv_qp *qp)
{
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad_send;
	struct ibv_recv_wr receive = {}, *bad_receive;
	struct ibv_wc wc;

	if (!qp->srq)
		OK(ibv_post_recv(qp, &receive, &bad_receive));
	OK(ibv_post_send(qp, &send, &bad_send));
	for (int polled = 0; polled < 2; polled++) {
		while (!ibv_poll_cq(cq, 1, &wc))
			;
		OK(wc.status);
	}
}

/* Raises several events and reads none of them, with edge-triggered epoll waiting for each. */
void show_wake_ups(const char *what, int file, void (*raise_event)(void))
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET };
	struct pollfd level = { .fd = file, .events = POLLIN | POLLOUT | POLLPRI };
	int epoll = epoll_create1(0), wake_ups = 0;

	OK(epoll_ctl(epoll, EPOLL_CTL_ADD, file, &event));
	printf("%s: %d wake-ups before any,", what, epoll_wait(epoll, &event, 1, 0));
	for (int i = 0; i < EVENTS; i++) {
		raise_event();
		wake_ups += epoll_wait(epoll, &event, 1, WAIT_MS);
	}
	EQUAL(poll(&level, 1, 0), 1);
	printf(" woken %d times in %d, for %#x, and poll gives %#x\n", wake_ups, EVENTS, event.events,
	       level.revents);
}

/* What a runtime may ask of a descriptor that it is given. No event must be waiting. */
void show_file(const char *what, int file)
{
	char bytes[16] = {};

	printf("%s: close-on-exec %d, non-blocking %d\n", what, fcntl(file, F_GETFD),
	       !!(fcntl(file, F_GETFL) & O_NONBLOCK));
	TRIED(ioctl(file, FIONBIO, &(int){ 1 }));
	TRIED(read(file, bytes, sizeof(bytes)));
	TRIED(write(file, bytes, 1));
	TRIED(lseek(file, 0, SEEK_SET));
	TRIED(ioctl(file, FIONBIO, &(int){ 0 }));
}

static int is_readable(int file)
{
	return poll(&(struct pollfd){ .fd = file, .events = POLLIN }, 1, 0);
}

static void fire_cq(void)
{
	OK(ibv_req_notify_cq(cq, 0));
	send_nothing(sender);
}

void completion_events(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);

	CHECK(channel && (cq = ibv_create_cq(context, 16, NULL, channel, 0)));
	sender = looped_qp(small_qp());
	show_file("a completion channel", channel->fd);
	show_wake_ups("completion events", channel->fd, fire_cq);
	TRIED(read(channel->fd, &(char){ 0 }, 1));
	/* Destroying a CQ withdraws its unread events. */
	OK(ibv_destroy_qp(sender));
	OK(ibv_destroy_cq(cq));
	SHOW(is_readable(channel->fd));
}

static struct ibv_cq *next_to_fire(struct ibv_comp_channel *channel)
{
	struct ibv_cq *fired;
	void *cq_context;

	OK(ibv_get_cq_event(channel, &fired, &cq_context));
	return fired;
}

/* Arms a CQ again over a CQE that has had its event. Another CQ's event then ends the wait. */
void second_arming(void)
{
	struct ibv_send_wr read = { .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED }, *bad;
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *unpolled;

	CHECK(channel && (cq = unpolled = ibv_create_cq(context, 16, NULL, channel, 0)));
	sender = looped_qp(small_qp());
	OK(ibv_req_notify_cq(unpolled, 0));
	OK(ibv_post_send(sender, &read, &bad));
	CHECK(next_to_fire(channel) == unpolled);
	OK(ibv_req_notify_cq(unpolled, 0));

	CHECK((cq = ibv_create_cq(context, 16, NULL, channel, 0)));
	sender = looped_qp(small_qp());
	fire_cq();
	printf("the second arming fired: %d\n", next_to_fire(channel) == unpolled);
}

static void ignore(int signal)
{
	(void)signal;
}

/* A wait ends at a signal, and a channel with O_ASYNC sends SIGIO for each event. */
void waits_for_events(void)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct itimerval often = { .it_interval.tv_usec = 20000, .it_value.tv_usec = 20000 };
	struct ibv_async_event event;
	void *cq_context;
	sigset_t io;

	CHECK(channel && (cq = ibv_create_cq(context, 16, NULL, channel, 0)));
	sender = looped_qp(small_qp());
	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL));
	OK(setitimer(ITIMER_REAL, &often, NULL));
	TRIED(ibv_get_cq_event(channel, &cq, &cq_context));
	TRIED(ibv_get_async_event(context, &event));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){}, NULL));

	sigemptyset(&io), sigaddset(&io, SIGIO);
	OK(sigprocmask(SIG_BLOCK, &io, NULL));
	OK(fcntl(channel->fd, F_SETOWN, getpid()));
	OK(fcntl(channel->fd, F_SETFL, O_ASYNC));
	for (int i = 0; i < 2; i++) {
		fire_cq();
		SHOW(sigtimedwait(&io, NULL, &(struct timespec){ .tv_sec = WAIT_MS / 1000 }));
	}
}

static struct ibv_qp *drained_qp(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	struct ibv_qp *qp = qp_in(IBV_QPS_RTS);

	OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	return qp;
}

static void drain_qp(void)
{
	drained_qp();
}

static void show_async_event(void)
{
	struct ibv_async_event event;

	OK(ibv_get_async_event(context, &event));
	printf("event: %s\n", ibv_event_type_str(event.event_type));
	ibv_ack_async_event(&event);
}

void async_events(void)
{
	show_file("a context's event file", context->async_fd);
	show_wake_ups("asynchronous events", context->async_fd, drain_qp);
	for (int i = 0; i < EVENTS; i++)
		show_async_event(), SHOW(is_readable(context->async_fd));
}

/* Linux goes on saying that the SQ is draining, and gives an SRQ's limit after it has fired. */
void answers_after_events(void)
{
	struct ibv_qp_init_attr wanted = small_qp();
	struct ibv_recv_wr receive = {}, *bad;
	struct ibv_qp *qp = drained_qp();

	show_async_event();
	show_qp(qp, IPV4);
	CHECK((wanted.srq = new_srq(8, 1, 0)));
	for (int i = 0; i < 2; i++)
		OK(ibv_post_srq_recv(wanted.srq, &receive, &bad));
	OK(ibv_modify_srq(wanted.srq, &(struct ibv_srq_attr){ .srq_limit = 2 }, IBV_SRQ_LIMIT));
	send_nothing(looped_qp(wanted));
	show_async_event();
	show_srq(wanted.srq);
}
