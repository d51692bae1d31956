/* Checked MPI traffic between any number of ranks. The argument chooses a part. */
#include <mpi.h>
#include <stdint.h>
#include <string.h>

#include "check.h"

enum { LONGEST = (4 << 20) + 3, ROUND_TRIPS = 500 };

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

static void one_sided(uint8_t *own, uint8_t *exposed)
{
	enum { BYTES = 1 << 20 };
	MPI_Win window;

	MPI_Win_create(exposed, BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	put_and_get(window, exposed, own, 8);
	put_and_get(window, exposed, own, BYTES);
	atomics(window, exposed);
	MPI_Win_free(&window);

	MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
	put_and_get(window, exposed, own, BYTES);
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

int main(int count, char **arguments)
{
	uint8_t *out = malloc(LONGEST), *in = malloc(LONGEST);

	MPI_Init(&count, &arguments);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	EQUAL(count, 2);
	if (!strcmp(arguments[1], "point-to-point"))
		point_to_point(out, in);
	else if (!strcmp(arguments[1], "collectives"))
		collectives(out, in);
	else if (!strcmp(arguments[1], "one-sided"))
		one_sided(out, in);
	else if (!strcmp(arguments[1], "ping-pong"))
		ping_pong();
	else
		CHECK(!"a known part");
	MPI_Finalize();
	printf("rank %d passed\n", rank);
	free(out);
	free(in);
	return 0;
}
