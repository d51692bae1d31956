/*
 * librdmacm's events and attributes, with both ends of a connection in one process on two NICs.
 *
 * Usage: cm SCENARIO VACANT_ADDRESS
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <poll.h>
#include <string.h>

#include <rdma/rdma_cma.h>

#include "check.h"

#define PORT 7000
#define WAIT_MS 60000

/* Reasons for a rejection, from the InfiniBand specification. */
#define INVALID_SERVICE_ID 8
#define CONSUMER_DEFINED 28

static struct sockaddr *server_address, *client_address, *vacant_address;

static in_addr_t ip(const struct sockaddr *address)
{
	return ((const struct sockaddr_in *)address)->sin_addr.s_addr;
}

static struct sockaddr *new_address(in_addr_t host, uint16_t port)
{
	struct sockaddr_in *address = malloc(sizeof(*address));

	*address = (struct sockaddr_in){ AF_INET, htons(port), { host }, { 0 } };
	return (struct sockaddr *)address;
}

static in_addr_t interface_ip(const char *name)
{
	struct ifaddrs *all, *interface;

	OK(getifaddrs(&all));
	for (interface = all; strcmp(interface->ifa_name, name) != 0; interface = interface->ifa_next)
		CHECK(interface->ifa_next);

	in_addr_t found = ip(interface->ifa_addr);

	freeifaddrs(all);
	return found;
}

static int has_event(struct rdma_event_channel *channel, int wait_ms)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, wait_ms);
}

struct event {
	struct rdma_cm_id *id;
	struct rdma_conn_param peer;
	char data[256];
};

static struct event expect(struct rdma_cm_id *id, enum rdma_cm_event_type type, int status)
{
	struct rdma_cm_event *event;

	CHECK(has_event(id->channel, WAIT_MS));
	OK(rdma_get_cm_event(id->channel, &event));
	EQUAL(event->event, type);
	EQUAL(event->status, status);
	CHECK(id == (type == RDMA_CM_EVENT_CONNECT_REQUEST ? event->listen_id : event->id));

	struct event copy = { .id = event->id, .peer = event->param.conn };

	if (copy.peer.private_data)
		memcpy(copy.data, copy.peer.private_data, copy.peer.private_data_len);
	OK(rdma_ack_cm_event(event));
	return copy;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	CHECK(channel);
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	return id;
}

static struct rdma_cm_id *new_listener(void)
{
	struct rdma_cm_id *id = new_id();

	OK(rdma_bind_addr(id, server_address));
	OK(rdma_listen(id, 1));
	return id;
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = { .cap = { 1, 3, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	OK(rdma_create_qp(id, NULL, &attr));
}

static struct rdma_cm_id *resolve(struct rdma_cm_id *id)
{
	OK(rdma_resolve_addr(id, client_address, server_address, WAIT_MS));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	OK(rdma_resolve_route(id, WAIT_MS));
	expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	create_qp(id);
	return id;
}

static struct rdma_cm_id *new_request(void)
{
	struct rdma_cm_id *id = resolve(new_id());

	OK(rdma_connect(id, NULL));
	return id;
}

static struct ibv_qp_attr query_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	OK(ibv_query_qp(id->qp, &attr, IBV_QP_STATE | IBV_QP_AV, &init));
	return attr;
}

static void connection(void)
{
	struct rdma_cm_id *listener = new_listener(), *client = new_id();
	uint8_t tos = 0x68, ack_timeout = 19;

	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &ack_timeout, 1));
	OK(rdma_connect(resolve(client), &(struct rdma_conn_param){
		.private_data = "request", .private_data_len = 7, .responder_resources = 4,
		.initiator_depth = 8, .retry_count = 5, .rnr_retry_count = 6,
	}));

	struct event request = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
	struct rdma_cm_id *server = request.id;

	OK(strcmp(request.data, "request"));
	EQUAL(request.peer.private_data_len, 56);
	EQUAL(request.peer.responder_resources, 8);
	EQUAL(request.peer.initiator_depth, 4);
	EQUAL(ip(rdma_get_peer_addr(server)), ip(client_address));
	EQUAL(rdma_get_dst_port(server), rdma_get_src_port(client));
	CHECK(server->verbs == listener->verbs && server->verbs != client->verbs);
	create_qp(server);
	OK(rdma_accept(server, &(struct rdma_conn_param){
		.private_data = "reply", .private_data_len = 5, .responder_resources = 2,
		.initiator_depth = 1, .rnr_retry_count = 3,
	}));

	struct event reply = expect(client, RDMA_CM_EVENT_ESTABLISHED, 0);

	OK(strcmp(reply.data, "reply"));
	EQUAL(reply.peer.private_data_len, 196);
	expect(server, RDMA_CM_EVENT_ESTABLISHED, 0);

	struct ibv_qp_attr active = query_qp(client), passive = query_qp(server);

	CHECK(active.qp_state == IBV_QPS_RTS && passive.qp_state == IBV_QPS_RTS);
	EQUAL(active.dest_qp_num, server->qp->qp_num);
	EQUAL(passive.dest_qp_num, client->qp->qp_num);
	CHECK(active.sq_psn == passive.rq_psn && active.rq_psn == passive.sq_psn);
	CHECK(active.max_rd_atomic == 2 && passive.max_dest_rd_atomic == 2);
	CHECK(active.max_dest_rd_atomic == 1 && passive.max_rd_atomic == 1);
	CHECK(active.retry_cnt == 5 && passive.retry_cnt == 5);
	CHECK(active.rnr_retry == 3 && passive.rnr_retry == 6);
	CHECK(active.ah_attr.grh.traffic_class == tos && passive.ah_attr.grh.traffic_class == tos);
	EQUAL(active.timeout, ack_timeout);

	OK(rdma_disconnect(client));
	expect(server, RDMA_CM_EVENT_DISCONNECTED, 0);
	OK(rdma_disconnect(server));
	expect(client, RDMA_CM_EVENT_DISCONNECTED, 0);
	expect(client, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
	expect(server, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
}

static void refusal(void)
{
	struct rdma_cm_id *listener = new_listener(), *client = new_request();

	OK(rdma_reject(expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0).id, "busy", 4));
	OK(strcmp(expect(client, RDMA_CM_EVENT_REJECTED, CONSUMER_DEFINED).data, "busy"));

	/* A listener that goes away takes its unseen requests with it. */
	client = new_request();
	CHECK(has_event(listener->channel, WAIT_MS));
	OK(rdma_destroy_id(listener));
	expect(client, RDMA_CM_EVENT_REJECTED, CONSUMER_DEFINED);
	expect(new_request(), RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID);
}

/* The firmware never knew this QP, so the provider has to flush it. */
static void drain(void)
{
	struct rdma_cm_id *client = resolve(new_id());
	struct ibv_send_wr marker = { .wr_id = 3, .opcode = IBV_WR_SEND }, *bad_send;
	struct ibv_recv_wr receive = { 0 }, *bad_receive;
	struct ibv_wc flushed[5];

	for (; receive.wr_id < 3; receive.wr_id++)
		OK(ibv_post_recv(client->qp, &receive, &bad_receive));
	OK(rdma_connect(client, NULL));
	expect(client, RDMA_CM_EVENT_REJECTED, INVALID_SERVICE_ID);
	OK(ibv_modify_qp(client->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	OK(ibv_post_send(client->qp, &marker, &bad_send));
	EQUAL(ibv_poll_cq(client->recv_cq, 4, flushed), 3);
	EQUAL(ibv_poll_cq(client->send_cq, 2, flushed + 3), 1);
	for (int i = 0; i < 4; i++) {
		EQUAL(flushed[i].wr_id, i);
		EQUAL(flushed[i].status, IBV_WC_WR_FLUSH_ERR);
	}
}

static void channels(void)
{
	struct rdma_cm_id *id = new_id();
	struct rdma_event_channel *first = id->channel, *second = rdma_create_event_channel();
	struct rdma_cm_event *event;

	OK(fcntl(first->fd, F_SETFL, O_NONBLOCK));
	CHECK(!has_event(first, 0));
	CHECK(rdma_get_cm_event(first, &event) == -1 && errno == EAGAIN);

	OK(rdma_resolve_addr(id, NULL, server_address, WAIT_MS));
	CHECK(has_event(first, WAIT_MS));
	OK(rdma_migrate_id(id, second));
	CHECK(!has_event(first, 0));
	expect(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	CHECK(!has_event(second, 0));
}

static void mistakes(void)
{
	struct rdma_cm_id *listener = new_listener(), *id = new_id();
	struct rdma_conn_param too_long = { .private_data = (char[57]){ 0 }, .private_data_len = 57 };

	CHECK(rdma_bind_addr(id, server_address) == -1 && errno == EADDRINUSE);
	CHECK(rdma_bind_addr(id, vacant_address) == -1 && errno == EADDRNOTAVAIL);
	OK(rdma_destroy_id(listener));
	OK(rdma_bind_addr(id, server_address));

	OK(rdma_resolve_addr(id, NULL, vacant_address, WAIT_MS));
	expect(id, RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
	CHECK(rdma_connect(resolve(new_id()), &too_long) == -1 && errno == EINVAL);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
		{ "connection", connection },
		{ "refusal", refusal },
		{ "drain", drain },
		{ "channels", channels },
		{ "mistakes", mistakes },
	};

	EQUAL(argc, 3);
	server_address = new_address(interface_ip("qedr0"), PORT);
	client_address = new_address(interface_ip("qedr1"), 0);
	vacant_address = new_address(inet_addr(argv[2]), PORT);
	for (size_t i = 0; i < sizeof(scenarios) / sizeof(*scenarios); i++) {
		if (strcmp(argv[1], scenarios[i].name) == 0) {
			scenarios[i].run();
			return 0;
		}
	}
	fprintf(stderr, "no such scenario: %s\n", argv[1]);
	return 2;
}
