/* What the parts of control.c share. */
#pragma once

#include <infiniband/verbs.h>
#include <string.h>

#include "check.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define EACH(type, name, ...) \
	for (type all[] = { __VA_ARGS__ }, *name = all; name < all + COUNT(all); name++)
/* For a verb that returns its error, and for one that returns an object. */
#define SHOW(call) printf("%s: %d\n", #call, (int)(call))
#define MADE(call) (errno = 0, made(#call, call))
/* For a call that returns -1 and sets errno. */
#define TRIED(call) printf("%s: %d\n", #call, (call) < 0 ? errno : 0)
#define FIELD(value) printf(" %s=%lld", strrchr(#value, '.') + 1, (long long)(value))

enum {
	PAGE = 4096,
	LINK_LOCAL = 1,
	IPV4 = 3,
	PORT = 7000,
	WAIT_MS = 20000,
	REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
};

/* Each group of trials gets its own. */
extern struct ibv_context *context, *peer;
extern struct ibv_pd *pd;
extern struct ibv_cq *cq;

char *pages(size_t count, int rights);
void *made(const char *call, void *object);
struct ibv_srq *new_srq(uint32_t depth, uint32_t sges, uint32_t limit);
void show_srq(struct ibv_srq *srq);

struct ibv_qp_init_attr small_qp(void);
struct ibv_qp *new_qp(void);
struct ibv_qp_attr attributes(enum ibv_qp_state state, int gid);
int move(struct ibv_qp *qp, enum ibv_qp_state from, enum ibv_qp_state to, int gid);
struct ibv_qp *qp_in(enum ibv_qp_state state);
void show_qp(struct ibv_qp *qp, int gid);

void qps(void), transitions(void), masks(void), values(void), queries(void), numbers(void);

struct ibv_qp *looped_qp(struct ibv_qp_init_attr wanted);
void send_nothing(struct ibv_qp *qp);
void show_file(const char *what, int file);
void show_wake_ups(const char *what, int file, void (*raise_event)(void));
void completion_events(void), second_arming(void), waits_for_events(void);
void async_events(void), answers_after_events(void);

/* NEAR is qedr0's address, and FAR is qedr1's. */
enum place { WILDCARD, LOCALHOST, NEAR, FAR, IPV6_WILDCARD, PLACES };
/* It lasts until the next call. */
struct sockaddr *address(enum place place, uint16_t port);
void ports_of_ids(void), mistakes_with_ids(void), connection_events(void);

void connections(void), refused_connections(void);
