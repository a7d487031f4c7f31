/* The listening socket. It accepts only as many connections as leave descriptors for the rest of the process:
 * the shards' links, restarts and files. */
#pragma once

#include "coordinator/http/connection.h"

struct listener {
    struct connections *pool;
    int socket;
    int port;
    bool is_loopback;
    struct event *readable; /* NULL until it listens */
    struct event *resume;
    double warned_at;
};

/* Also settles the pool's limit of connections. */
bool listener_open(struct listener *listener, struct connections *pool, const char *host, int port,
                   struct error *error);
void listener_close(struct listener *listener);
