/* The listening sockets and the route table, on one libevent loop. */
#pragma once

#include <event2/event.h>
#include <event2/http.h>

#include "common/error.h"
#include "coordinator/http/exchange.h"

struct http_route {
    enum evhttp_cmd_type method; /* GET answers HEAD too */
    const char *path;            /* one `*` may stand for any text. The first path that fits is the route */
    void (*handle)(void *context, struct http_exchange *exchange);
    const void *data; /* for the handler */
};

struct http_site {
    const struct http_route *routes;
    size_t route_count;
    /* Answers a request that no route takes, with 404 or 405. */
    void (*refuse)(struct http_exchange *exchange, int status, const char *message);
    void *context;
    struct http_observer observer;
};

struct http_server;

/* Port 0 takes a free one. */
struct http_server *http_server_create(struct event_base *loop, const char *host, int port,
                                       struct http_site site, struct error *error);
/* Closes every connection. Exchanges that are still open are abandoned. */
void http_server_destroy(struct http_server *server);

/* "http://HOST:PORT" */
const char *http_server_url(const struct http_server *server);
