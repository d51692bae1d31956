/* The part of control.c that connects qedr0 to qedr1, and prints the events of both ends. */
#include <poll.h>
#include <rdma/rdma_cma.h>

#include "control.h"

static struct rdma_cm_id *listener;

/* Each id gets a channel of its own, as the order of two ids' events is not fixed. */
static struct rdma_cm_id *lone_id(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	CHECK(channel);
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	return id;
}

/* Returns the id that the event names. */
static struct rdma_cm_id *show_event(const char *end, struct rdma_cm_id *id)
{
	struct rdma_cm_event *event;
	struct rdma_conn_param p;

	EQUAL(poll(&(struct pollfd){ .fd = id->channel->fd, .events = POLLIN }, 1, WAIT_MS), 1);
	OK(rdma_get_cm_event(id->channel, &event));
	p = event->param.conn, id = event->id;
	printf("%s: %s %d \"%.8s\"", end, rdma_event_str(event->event), event->status,
	       p.private_data ? (const char *)p.private_data : "");
	FIELD(p.private_data_len), FIELD(p.responder_resources), FIELD(p.initiator_depth);
	FIELD(p.flow_control), FIELD(p.retry_count), FIELD(p.rnr_retry_count), FIELD(p.srq);
	printf(" has_qp_num=%d\n", p.qp_num != 0);
	OK(rdma_ack_cm_event(event));
	return id;
}

/* The default packet lifetime and ACK timeout are left out, as Linux has changed them. */
static void show_id(const char *end, struct rdma_cm_id *id)
{
	printf("%s is on %s,", end, id->verbs ? ibv_get_device_name(id->verbs->device) : "no device");
	FIELD(id->route.num_paths);
	if (id->route.num_paths) {
		struct ibv_sa_path_rec p = *id->route.path_rec;

		FIELD(p.hop_limit), FIELD(p.traffic_class), FIELD(p.reversible), FIELD(p.numb_path);
		FIELD(p.pkey), FIELD(p.sl), FIELD(p.mtu);
	}
	if (id->qp) {
		struct ibv_qp_init_attr init;
		struct ibv_qp_attr a;

		OK(ibv_query_qp(id->qp, &a, IBV_QP_STATE | IBV_QP_AV, &init));
		FIELD(a.qp_state), FIELD(a.path_mtu), FIELD(a.qp_access_flags);
		FIELD(a.max_rd_atomic), FIELD(a.max_dest_rd_atomic), FIELD(a.min_rnr_timer);
		FIELD(a.retry_cnt), FIELD(a.rnr_retry), FIELD(a.ah_attr.grh.sgid_index);
	}
	printf("\n");
}

static struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = { .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC };

	OK(rdma_create_qp(id, NULL, &wanted));
	return id;
}

static void listen_at(enum place place)
{
	listener = lone_id();
	OK(rdma_bind_addr(listener, address(place, PORT)));
	OK(rdma_listen(listener, 1));
}

static struct rdma_cm_id *new_client(void)
{
	struct rdma_cm_id *id = lone_id();

	OK(rdma_bind_addr(id, address(NEAR, 0)));
	OK(rdma_resolve_addr(id, NULL, address(FAR, PORT), WAIT_MS));
	show_event("client", id);
	OK(rdma_resolve_route(id, WAIT_MS));
	return with_qp(show_event("client", id));
}

/* Returns the server's id for the request. */
static struct rdma_cm_id *request(struct rdma_cm_id *client, struct rdma_conn_param *param)
{
	struct rdma_cm_id *server;

	OK(rdma_connect(client, param));
	server = show_event("listener", listener);
	OK(rdma_migrate_id(server, rdma_create_event_channel()));
	return with_qp(server);
}

static void accept_request(struct rdma_cm_id *client, struct rdma_cm_id *server,
			   struct rdma_conn_param *param)
{
	OK(rdma_accept(server, param));
	show_event("client", client), show_event("server", server);
	show_id("client", client), show_id("server", server);
}

void connections(void)
{
	struct rdma_conn_param asked = { "request", 8, 4, 8, 1, 9, 6, 0, 0 };
	struct rdma_conn_param granted = { "reply", 6, 0, 1, 0, 2, 9, 0, 0 };
	struct rdma_cm_id *client, *server;

	listen_at(WILDCARD), show_id("listener", listener);
	client = new_client(), show_id("client", client);
	server = request(client, &asked), show_id("server", server);
	accept_request(client, server, &granted);
	TRIED(rdma_connect(client, NULL));
	TRIED(rdma_accept(server, NULL));
	TRIED(rdma_notify(server, IBV_EVENT_COMM_EST));
	TRIED(rdma_disconnect(client));
	show_event("server", server);
	TRIED(rdma_disconnect(server));
	show_event("client", client);
	TRIED(rdma_disconnect(client));
	show_event("client", client), show_event("server", server);
	TRIED(rdma_disconnect(client));

	/* With the defaults, and then one end goes away without a word. */
	client = new_client();
	server = request(client, NULL);
	accept_request(client, server, NULL);
	rdma_destroy_qp(server), OK(rdma_destroy_id(server));
	show_event("client", client), show_id("client", client);
}

void refused_connections(void)
{
	static const char long_data[UINT8_MAX];
	struct rdma_cm_id *client = new_client(), *server;

	OK(rdma_connect(client, NULL));
	show_event("client of nobody", client), show_id("client", client);
	TRIED(rdma_connect(client, NULL));
	TRIED(rdma_disconnect(client));

	listen_at(FAR), show_id("listener", listener);
	client = new_client();
	TRIED(rdma_connect(client, &(struct rdma_conn_param){ .responder_resources = 200 }));
	TRIED(rdma_connect(client, &(struct rdma_conn_param){ long_data, .private_data_len = 57 }));
	server = request(client, NULL);
	TRIED(rdma_reject(server, long_data, 149));
	TRIED(rdma_reject(server, "busy", 5));
	show_event("rejected client", client);
	TRIED(rdma_reject(server, NULL, 0));
	TRIED(rdma_disconnect(server));

	server = request(client = new_client(), NULL);
	TRIED(rdma_accept(server, &(struct rdma_conn_param){ long_data, .private_data_len = 197 }));
	show_event("client of a long reply", client);

	server = request(client = new_client(), NULL);
	rdma_destroy_qp(server), OK(rdma_destroy_id(server));
	show_event("client of a destroyed id", client);
}
