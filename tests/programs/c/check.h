/* Assertions that name the line and the values, then end the program. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define EQUAL(actual, expected) equal(actual, expected, #actual, __LINE__)
#define OK(call) EQUAL(call, 0)
#define CHECK(condition) equal(!!(condition), 1, #condition, __LINE__)

static inline void equal(long long actual, long long expected, const char *text, int line)
{
	if (actual == expected)
		return;
	fprintf(stderr, "line %d: %s is %lld, not %lld (errno %d)\n", line, text, actual, expected,
		errno);
	exit(1);
}
