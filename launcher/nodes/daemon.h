/* Open MPI's daemon, which starts the ranks of one node: what mpirun asks of it, and running it. */
#pragma once

#include "comm/link/nodes.h"
#include "coordinator/cluster/job.h"

/* Picks the daemon's settings out of the words that mpirun would have a remote shell run. */
bool daemon_read_command(int count, char *const *words, struct link_daemon *daemon, struct error *error);
/* Whether each setting is one plain word. */
bool daemon_is_valid(const struct link_daemon *daemon);

/* What a node's daemons start, whatever they are asked to. */
struct node_shards {
    int32_t node_rank;
    const char *coordinator;
    const char *model; /* NULL leaves it to the coordinator */
};

bool daemon_start(const struct link_daemon *daemon, const struct node_shards *shards,
                  struct job_process *process, struct error *error);
