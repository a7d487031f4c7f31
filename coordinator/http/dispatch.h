/* From a connection's request to a route's handler, or to a refusal in that route's shape. */
#pragma once

#include "coordinator/http/access.h"
#include "coordinator/http/connection.h"
#include "coordinator/http/server.h"

struct dispatcher {
    struct http_site site;
    struct access access;
};

struct connection_events dispatcher_events(struct dispatcher *dispatcher);
