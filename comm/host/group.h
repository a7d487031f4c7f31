/* The shards of one MPI job, and their collectives on host memory. An MPI error ends the whole job. */
#pragma once

#include <stdbool.h>

#include "common/collectives.h"

/* Starts MPI; once per process. The collectives go over MPI. */
struct collectives *group_join(void);

/* Moves the collectives to shared memory if all shards are on one host and it has room. Collective. */
bool group_use_shared_memory(struct collectives *collectives);

/* Seconds spent so far in all-reduce and all-gather. */
double group_collective_seconds(const struct collectives *collectives);

/* Ends MPI. Collective. */
void group_leave(struct collectives *collectives);
