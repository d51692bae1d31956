/* The part of control.c that tries the connection manager's ids. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control.h"

enum habit { PLAIN, REUSING, LISTENING, REUSING_AND_LISTENING, HABITS };

static struct rdma_event_channel *channel;

struct sockaddr *address(enum place place, uint16_t port)
{
	static union { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; } result;
	union ibv_gid gid;

	memset(&result, 0, sizeof(result));
	result.v4.sin_family = place == IPV6_WILDCARD ? AF_INET6 : AF_INET;
	result.v4.sin_port = htons(port);
	if (place == LOCALHOST)
		result.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	if (place == NEAR || place == FAR) {
		OK(ibv_query_gid(place == NEAR ? context : peer, 1, IPV4, &gid));
		memcpy(&result.v4.sin_addr, gid.raw + 12, 4);
	}
	return &result.any;
}

/* It is only bound to, so nothing is sent there. */
static struct sockaddr *nobodys_address(void)
{
	struct sockaddr *result = address(WILDCARD, PORT);

	((struct sockaddr_in *)result)->sin_addr.s_addr = inet_addr("198.51.100.1");
	return result;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;

	CHECK(channel || (channel = rdma_create_event_channel()));
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	return id;
}

static int set(struct rdma_cm_id *id, int option, int value)
{
	return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof(value));
}

/* Returns the error of the bind, or that of the listen as a negative number. */
static int occupy(struct rdma_cm_id *id, enum place place, enum habit habit)
{
	OK(set(id, RDMA_OPTION_ID_REUSEADDR, habit == REUSING || habit == REUSING_AND_LISTENING));
	if (rdma_bind_addr(id, address(place, PORT)))
		return errno;
	return habit >= LISTENING && rdma_listen(id, 1) ? -errno : 0;
}

/* Two ids want one port, at each pair of addresses and in each pair of ways. */
void ports_of_ids(void)
{
	for (enum place held = 0; held < PLACES; held++)
		for (enum habit holder = 0; holder < HABITS; holder++) {
			struct rdma_cm_id *first = new_id();

			printf("held at %d in way %d: %d, then", held, holder, occupy(first, held, holder));
			for (int try = 0; try < PLACES * HABITS; try++) {
				struct rdma_cm_id *second = new_id();

				printf(" %d", occupy(second, try / HABITS, try % HABITS));
				OK(rdma_destroy_id(second));
			}
			printf("\n");
			OK(rdma_destroy_id(first));
		}
}

void mistakes_with_ids(void)
{
	struct rdma_cm_id *id = new_id();
	struct rdma_conn_param param = { .qp_num = 2 };

	TRIED(rdma_notify(id, IBV_EVENT_COMM_EST));
	TRIED(rdma_reject(id, NULL, 0));
	TRIED(rdma_bind_addr(id, &(struct sockaddr){ .sa_family = AF_UNIX }));
	TRIED(rdma_bind_addr(id, nobodys_address()));
	TRIED(set(id, RDMA_OPTION_ID_TOS, 0));
	TRIED(set(id, 99, 0));
	TRIED(rdma_bind_addr(id, address(NEAR, PORT)));
	TRIED(rdma_bind_addr(id, address(NEAR, PORT + 1)));
	TRIED(rdma_resolve_route(id, WAIT_MS));
	TRIED(rdma_connect(id, &param));
	TRIED(rdma_accept(id, &param));
	TRIED(rdma_disconnect(id));
	TRIED(set(id, RDMA_OPTION_ID_REUSEADDR, 0));
	TRIED(set(id, RDMA_OPTION_ID_AFONLY, 1));
	TRIED(rdma_listen(id, 1));
	TRIED(rdma_listen(id, 1));
	TRIED(set(id, RDMA_OPTION_ID_REUSEADDR, 1));
	TRIED(set(id, RDMA_OPTION_ID_AFONLY, 1));
	TRIED(rdma_resolve_addr(id, NULL, address(FAR, PORT), WAIT_MS));
	if (!fork()) {
		TRIED(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		exit(0);
	}
	CHECK(wait(NULL) > 0);
}

static void resolve_address(void)
{
	OK(rdma_resolve_addr(new_id(), NULL, address(FAR, PORT), WAIT_MS));
}

void connection_events(void)
{
	new_id();
	show_file("a connection channel", channel->fd);
	show_wake_ups("connection events", channel->fd, resolve_address);
}
