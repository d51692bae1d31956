/* The part of control.c that raises events, and waits for them as an event loop does. */
#include <poll.h>
#include <sys/epoll.h>

#include "control.h"

enum { EVENTS = 5, WAIT_MS = 20000 };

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
	show_wake_ups("completion events", channel->fd, fire_cq);
	/* Destroying a CQ withdraws its unread events. */
	OK(ibv_destroy_qp(sender));
	OK(ibv_destroy_cq(cq));
	SHOW(is_readable(channel->fd));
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
