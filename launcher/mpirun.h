/* Open MPI's launcher: starting one, and being started by one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/error.h"

struct mpirun {
    pid_t pid;
    int exit_descriptor; /* readable once it has ended; the caller closes it */
};

/* Starts `shards` copies of this program that connect to `link_address`. They end if this process dies. */
bool mpirun_start(struct mpirun *mpirun, int32_t shards, const char *link_address, struct error *error);
/* Returns once it has ended, by force if the closing of the link was not enough. */
void mpirun_finish(const struct mpirun *mpirun);

/* False unless a user's mpirun started this process. */
bool mpirun_find_rank(int32_t *rank, int32_t *ranks);

/* For a rank, before MPI starts: die with the launcher, and undo a binding that nobody asked for. */
void mpirun_prepare_rank(void);

/* Lets this process run on every core that its parent may use. */
void mpirun_widen_affinity(pid_t parent);
