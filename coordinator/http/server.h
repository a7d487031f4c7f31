/* The listening sockets and the route table, on one libevent loop. */
#pragma once

#include <event2/event.h>

#include "base/error.h"
#include "coordinator/http/exchange.h"
#include "coordinator/http/request.h"

struct http_route {
    enum evhttp_cmd_type method; /* GET answers HEAD too */
    const char *path;            /* one `*` may stand for any text. The first matching route is taken */
    void (*handle)(void *context, struct http_exchange *exchange);
    const void *data; /* for the handler */
};

struct http_site {
    const struct http_route *routes;
    size_t route_count;
    /* So many of them, at the end, control the server. They need the admin key if there is one, and are
     * served even when the server is full. */
    size_t admin_route_count;
    /* Whether the route needs no key, and is served even when the server is full. Its handler must answer at
     * once. */
    bool (*is_open)(const struct http_route *route);
    /* NULL, or the handler of a GET route that needs no key either, but follows all other rules. */
    void (*keyless)(void *context, struct http_exchange *exchange);
    /* Answers a request that is refused before it reaches a handler. */
    void (*refuse)(struct http_exchange *exchange, int status, const char *message);
    void *context;
    struct http_observer observer;
};

struct http_server;

/* Port 0 takes a free one. `options` must outlive the server. */
struct http_server *http_server_create(struct event_base *loop, const char *host, int port,
                                       const struct http_options *options, struct http_site site,
                                       struct error *error);
/* Closes every connection. Exchanges that are still open are abandoned. */
void http_server_destroy(struct http_server *server);

/* Lets up to `count` threads write the events of streams. The number of threads never falls. */
void http_server_use_senders(struct http_server *server, int32_t count);

/* "http://HOST:PORT", or https. */
const char *http_server_url(const struct http_server *server);
