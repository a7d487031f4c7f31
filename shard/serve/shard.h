/* A shard process: one MPI rank that holds a slice of the model and does what the coordinator's plans say. */
#pragma once

#include "comm/link/greeting.h"
#include "comm/link/socket.h"

/* How a shard gets to its coordinator. */
struct invitation {
    struct link_address address;
    char secret[1024];
};

struct shard_options {
    struct invitation invitation;
    bool invited_by_rank_0; /* only that rank has the invitation */
    int32_t replicas;       /* that the job's ranks make up */
    uint64_t group;         /* 0 draws one */
    const char *model;      /* where this host has it; NULL to ask the coordinator */
    double patience;        /* seconds to wait for a coordinator that is not there yet */
    /* The shard logs to the same place as the coordinator, and so leaves it to report failures. */
    bool shares_log;
};

/* Serves until the link closes. False after a failure that it has logged, or that another rank has. */
bool shard_run(const struct shard_options *options);
