/* The other nodes of --nnodes: passes the requests of mpirun's agents on to them (comm/link/nodes.h). An
 * agent whose node is away waits for it, and so does that mpirun. Event loop only. */
#pragma once

#include <event2/bufferevent.h>

#include "comm/link/nodes.h"

struct nodes;

/* `count` includes this node. */
struct nodes *nodes_create(int32_t count);
/* Tells the nodes to exit. */
void nodes_destroy(struct nodes *nodes);

static inline bool nodes_have(const struct link_identity *identity)
{
    return identity->group == LINK_GROUP_OF_NODES || identity->group == LINK_GROUP_OF_AGENTS;
}

/* Takes the link of a node or an agent, as a `gate_callback` does. */
void nodes_admit(struct nodes *nodes, struct bufferevent *link, const struct link_identity *identity,
                 const char *refusal);
void nodes_announce_drain(struct nodes *nodes);
/* Adds the nodes that are not connected to the message, if there are any. */
void nodes_name_absent(const struct nodes *nodes, struct error *error);
