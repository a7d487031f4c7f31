/* Passes a connection's request to its route's handler, or refuses it in that route's error shape. */
#pragma once

#include "coordinator/http/access.h"
#include "coordinator/http/connection.h"
#include "coordinator/http/server.h"

struct dispatcher {
    struct http_site site;
    struct access access;
};

struct connection_events dispatcher_events(struct dispatcher *dispatcher);
