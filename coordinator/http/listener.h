/* The listening socket. It accepts only as many connections as leave enough descriptors for the rest of the
 * process: the shards' links, restarts and files. */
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

/* Also fixes the pool's limit on connections. */
bool listener_open(struct listener *listener, struct connections *pool, const char *host, int port,
                   struct error *error);
void listener_close(struct listener *listener);
