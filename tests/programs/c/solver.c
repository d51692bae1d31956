/* Checked MPI traffic between any number of ranks. The arguments choose the parts. */
#include <mpi.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { LONGEST = (4 << 20) + 3, ROUND_TRIPS = 1500 };

static int rank, ranks, next, previous;

/* Differs by sender, by length and by position. */
static uint8_t byte_of(int sender, int length, int index)
{
	return (uint8_t)(sender * 89 + length * 13 + index + index / 251);
}

static void fill(uint8_t *bytes, int sender, int length)
{
	for (int i = 0; i < length; i++)
		bytes[i] = byte_of(sender, length, i);
}

static void verify(const uint8_t *bytes, int sender, int length)
{
	for (int i = 0; i < length; i++)
		EQUAL(bytes[i], byte_of(sender, length, i));
}

static void point_to_point(uint8_t *out, uint8_t *in)
{
	static const int lengths[] = { 0, 1, 8, 200, 257, 4096, 8193, 70000, 1 << 20, LONGEST };

	for (size_t i = 0; i < sizeof(lengths) / sizeof(*lengths); i++) {
		int length = lengths[i], count;
		MPI_Status status;

		fill(out, rank, length);
		MPI_Sendrecv(out, length, MPI_BYTE, next, length % 1000, in, LONGEST, MPI_BYTE,
			     previous, length % 1000, MPI_COMM_WORLD, &status);
		MPI_Get_count(&status, MPI_BYTE, &count);
		EQUAL(count, length);
		verify(in, previous, length);
	}
}

static void collectives(uint8_t *out, uint8_t *in)
{
	enum { BROADCAST = 300000, EACH = 20000, TERMS = 5000 };
	static long terms[TERMS], sums[TERMS];

	for (int root = 0; root < ranks; root++) {
		if (rank == root)
			fill(in, root, BROADCAST);
		MPI_Bcast(in, BROADCAST, MPI_BYTE, root, MPI_COMM_WORLD);
		verify(in, root, BROADCAST);
	}
	for (int i = 0; i < TERMS; i++)
		terms[i] = (long)i * (rank + 1);
	MPI_Allreduce(terms, sums, TERMS, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < TERMS; i++)
		EQUAL(sums[i], (long)i * ranks * (ranks + 1) / 2);

	for (int peer = 0; peer < ranks; peer++)
		fill(out + peer * EACH, rank * ranks + peer, EACH);
	MPI_Alltoall(out, EACH, MPI_BYTE, in, EACH, MPI_BYTE, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		verify(in + peer * EACH, peer * ranks + rank, EACH);
}

static void put_and_get(MPI_Win window, uint8_t *exposed, uint8_t *own, int length)
{
	fill(own, rank, length);
	MPI_Win_fence(0, window);
	MPI_Put(own, length, MPI_BYTE, next, 0, length, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	verify(exposed, previous, length);
	MPI_Get(own, length, MPI_BYTE, previous, 0, length, MPI_BYTE, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	verify(own, (previous + ranks - 1) % ranks, length);
}

/* Every rank adds to rank 0's first word, and tries to claim its second. */
static void atomics(MPI_Win window, uint8_t *exposed)
{
	enum { ADDS = 10 };
	long one = 1, none = 0, claim = rank + 1, before, tickets = 0, total;

	memset(exposed, 0, 3 * sizeof(long));
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	for (int i = 0; i < ADDS; i++) {
		MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_flush(0, window);
		tickets += before;
	}
	MPI_Compare_and_swap(&claim, &none, &before, MPI_LONG, 0, sizeof(long), window);
	MPI_Accumulate(&claim, 1, MPI_LONG, 0, 2 * sizeof(long), 1, MPI_LONG, MPI_SUM, window);
	MPI_Win_unlock(0, window);

	MPI_Allreduce(&tickets, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	EQUAL(total, ADDS * ranks * (ADDS * ranks - 1) / 2);
	long won = before == 0;
	MPI_Allreduce(&won, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	EQUAL(total, 1);
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	MPI_Get(&total, 1, MPI_LONG, 0, 2 * sizeof(long), 1, MPI_LONG, window);
	MPI_Win_unlock(0, window);
	EQUAL(total, ranks * (ranks + 1) / 2);
}

static void one_sided(uint8_t *own, uint8_t *exposed, int with_atomics)
{
	enum { BYTES = 1 << 20 };
	MPI_Win window;

	MPI_Win_create(exposed, BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	put_and_get(window, exposed, own, 8);
	put_and_get(window, exposed, own, BYTES);
	if (with_atomics)
		atomics(window, exposed);
	MPI_Win_free(&window);

	MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
	put_and_get(window, exposed, own, BYTES);
	if (with_atomics)
		atomics(window, exposed);
	MPI_Win_free(&window);
}

/* Eight bytes at a time, between ranks 0 and 1. */
static void ping_pong(void)
{
	for (int64_t i = 0; i < 2 * ROUND_TRIPS && rank < 2; i++) {
		int64_t value = rank == i % 2 ? i : -1;

		if (value == i)
			MPI_Send(&value, 1, MPI_INT64_T, !rank, 0, MPI_COMM_WORLD);
		else
			MPI_Recv(&value, 1, MPI_INT64_T, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		EQUAL(value, i);
	}
}

/* Rank 0 spins on its own window until the others have added to it. */
static void spin_on_own_window(void)
{
	static long counter;
	long one = 1, seen = 0;
	MPI_Win window;

	MPI_Win_create(&counter, sizeof(counter), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_lock_all(0, window);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank != 0) {
		/* So that rank 0 has left the barrier, in which it would serve the request. */
		usleep(200000);
		MPI_Accumulate(&one, 1, MPI_LONG, 0, 0, 1, MPI_LONG, MPI_SUM, window);
		MPI_Win_flush(0, window);
	}
	while (rank == 0 && seen < ranks - 1) {
		MPI_Fetch_and_op(NULL, &seen, MPI_LONG, 0, 0, MPI_NO_OP, window);
		MPI_Win_flush(0, window);
	}
	MPI_Win_unlock_all(window);
	MPI_Win_free(&window);
}

/* New pages at an old address, which a stale cache of registrations would miss. */
static void remapped_buffers(void)
{
	enum { BYTES = 1 << 20, ROUNDS = 4 };
	uint8_t *out = NULL;

	for (int round = 0; round < ROUNDS; round++) {
		out = mmap(out, 2 * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		CHECK(out != MAP_FAILED);
		fill(out, rank + round, BYTES);
		MPI_Sendrecv(out, BYTES, MPI_BYTE, next, 0, out + BYTES, BYTES, MPI_BYTE, previous, 0,
			     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		verify(out + BYTES, previous + round, BYTES);
		OK(munmap(out, 2 * BYTES));
	}
}

static void any_source(void)
{
	for (int round = 0; round < 20; round++) {
		int sender = -1;
		MPI_Request request;
		MPI_Status status;

		/* Each rank in turn is late, so that its message is there before its receive. */
		if (round % ranks == rank)
			usleep(5000);
		MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &sender, 1, MPI_INT, MPI_ANY_SOURCE, 0,
			     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		EQUAL(sender, previous);
		MPI_Isend(&rank, 1, MPI_INT, next, 1, MPI_COMM_WORLD, &request);
		MPI_Probe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &status);
		EQUAL(status.MPI_SOURCE, previous);
		MPI_Recv(&sender, 1, MPI_INT, previous, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
	}
}

/*
 * For each long message that comes before its receive, libfabric posts one receive more than it
 * has used. The ping-pong then goes round the receive queue.
 */
static void unexpected_long_messages(uint8_t *out, uint8_t *in)
{
	enum { BYTES = 1 << 20, MESSAGES = 4 };

	fill(out, 0, BYTES);
	for (int i = 0; i < MESSAGES && rank < 2; i++) {
		if (rank == 0) {
			MPI_Send(out, BYTES, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
		} else {
			MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			MPI_Recv(in, BYTES, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			verify(in, 0, BYTES);
		}
	}
	ping_pong();
}

static void run_part(const char *part, uint8_t *out, uint8_t *in)
{
	if (!strcmp(part, "point-to-point"))
		point_to_point(out, in);
	else if (!strcmp(part, "collectives"))
		collectives(out, in);
	else if (!strcmp(part, "one-sided"))
		one_sided(out, in, 1);
	else if (!strcmp(part, "put-and-get") || !strcmp(part, "threaded-put-and-get"))
		one_sided(out, in, 0);
	else if (!strcmp(part, "ping-pong"))
		ping_pong();
	else if (!strcmp(part, "spin"))
		spin_on_own_window();
	else if (!strcmp(part, "remapped"))
		remapped_buffers();
	else if (!strcmp(part, "any-source"))
		any_source();
	else if (!strcmp(part, "unexpected"))
		unexpected_long_messages(out, in);
	else
		CHECK(!"a known part");
}

int main(int count, char **arguments)
{
	uint8_t *out = malloc(LONGEST), *in = malloc(LONGEST);

	CHECK(count >= 2);
	int threads = strstr(arguments[1], "threaded") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
	int provided;

	MPI_Init_thread(&count, &arguments, threads, &provided);
	CHECK(provided >= threads);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	for (int i = 1; i < count; i++) {
		run_part(arguments[i], out, in);
		MPI_Barrier(MPI_COMM_WORLD);
	}
	MPI_Finalize();
	printf("rank %d passed\n", rank);
	free(out);
	free(in);
	return 0;
}
