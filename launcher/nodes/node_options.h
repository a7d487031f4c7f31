/* The flags that make several runs of one command into one server. */
#pragma once

#include "comm/link/socket.h"
#include "launcher/hostfile.h"

struct node_options {
    int32_t count;       /* 0 where it was not given */
    int32_t rank;        /* -1 where it was not given */
    const char *address; /* of node 0 */
    int32_t port;
    bool headless;
};

/* Fills in what was not given: with `from_pod`, from a LeaderWorkerSet's variables first. */
bool node_options_complete(struct node_options *nodes, bool from_pod, struct error *error);

/* Where the other nodes dial node 0, and where that listens. */
struct link_address node_options_dialled(const struct node_options *nodes);
struct link_address node_options_listened(const struct node_options *nodes);
/* A host for each node, by the name that mpirun will pass to its agent. `slots` may be 0. */
void node_options_hosts(const struct node_options *nodes, int32_t slots, struct hostfile *hosts);

enum {
    MOST_NODES = 4096
};
