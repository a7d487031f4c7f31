/* How Open MPI's daemons get to other nodes without ssh. A node dials the coordinator and waits. mpirun runs
 * an agent in the place of ssh, and that dials the coordinator too. Both open with the greeting of a shard.
 *
 *   agent to node  LINK_DAEMON_START  struct link_daemon, once the node is there
 *   node to agent  LINK_DAEMON_ENDED  the daemon's id, then the reason if it failed
 *   to a node      LINK_DAEMON_STOP   the id of a daemon whose agent has gone
 *   to a node      LINK_DRAINING      the server is finishing its requests, and still needs the shards
 *   to a node      LINK_FAREWELL
 *
 * No frame carries a command, a path or a variable. The node makes the daemon's command line itself. */
#pragma once

#include "comm/link/greeting.h"

/* In `link_identity.group`. `rank` is then a node's rank, and `count` the number of nodes. */
enum {
    LINK_GROUP_OF_NODES = 1,
    LINK_GROUP_OF_AGENTS = 2,
};

enum {
    LINK_DAEMON_SETTINGS = 5,
    LINK_SETTING_BYTES = 2048,
    LINK_LONGEST_NODE_FRAME = 16384,
    LINK_NODE_SILENCE_SECONDS = 15, /* after which either side takes the other's host for gone */
};

struct link_daemon {
    uint64_t id;                                             /* the coordinator's number for it */
    uint64_t group;                                          /* what its shards will send in LINK_HELLO */
    uint64_t kind;                                           /* which version of Open MPI it is of */
    char settings[LINK_DAEMON_SETTINGS][LINK_SETTING_BYTES]; /* the job that it joins, and where */
};
