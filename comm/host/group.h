/* The shards of one MPI job, and their collectives on host memory. An MPI error ends the whole job. */
#pragma once

#include <stdbool.h>

#include "base/types/collectives.h"

/* Starts MPI; once per process. The collectives go over MPI, and a shard's seat counts only this job. */
struct collectives *group_join(void);

/* These two functions split a group into equal ranges of ranks, and return this shard's range as a new group.
 * Collective. */
struct collectives *group_enter_replica(struct collectives *all, int32_t replicas);
struct collectives *group_enter_stage(struct collectives *replica, int32_t stages);

/* Sets `stage->team` to this shard's range of `size` ranks, which must divide the stage's. A team of that
 * size is kept. Collective. */
void group_form_teams(struct collectives *stage, int32_t size, bool may_share_memory);

/* Moves the collectives to shared memory if all shards are on one host and it has room. Collective. */
bool group_use_shared_memory(struct collectives *collectives);

/* Seconds spent so far in all calls but broadcasts, those of the team included. */
double group_collective_seconds(const struct collectives *collectives);

/* The MPI library's name and version, for people. */
void group_write_version(char *text, size_t size);

/* Ends MPI, given the group that was entered last. Collective. */
void group_leave(struct collectives *collectives);
