#include "coordinator/http/server.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/numbers.h"
#include "coordinator/http/budget.h"
#include "coordinator/http/dispatch.h"
#include "coordinator/http/listener.h"

struct http_server {
    struct dispatcher dispatcher;
    struct connections pool;
    struct listener listener;
    char url[320];
};

static bool check_memory(const struct http_limits *limits, struct error *error)
{
    return limits->buffered_bytes >= limits->body_bytes ||
           FAIL(error, "--max-buffered-bytes must be at least --max-body-bytes, which is %s",
                size_text((uint64_t)limits->body_bytes).text);
}

static bool check_admin_routes(const struct http_server *server, const struct http_options *options,
                               const char *host, struct error *error)
{
    return server->dispatcher.site.admin_route_count == 0 || server->listener.is_loopback ||
           options->keys.count > 0 || options->admin_key ||
           FAIL(
               error,
               "with --enable-admin-routes (or VLLM_SERVER_DEV_MODE), anyone who can reach %s could stop "
               "this server or replace its weights; set --admin-api-key or --api-key, or listen on 127.0.0.1",
               host);
}

struct http_server *http_server_create(struct event_base *loop, const char *host, int port,
                                       const struct http_options *options, struct http_site site,
                                       struct error *error)
{
    struct http_server *server = memory_new(1, sizeof *server);
    struct connections *pool = &server->pool;
    server->dispatcher.site = site;
    *pool = (struct connections){
        .loop = loop, .limits = options->limits, .events = dispatcher_events(&server->dispatcher)};
    if (!pool->limits.buffered_bytes)
        pool->limits.buffered_bytes = budget_usual_limit(pool->limits.body_bytes);
    connections_init(pool);
    if (!check_memory(&pool->limits, error) || !access_init(&server->dispatcher.access, options, error) ||
        !channel_load_tls(options, &pool->tls, error) ||
        !listener_open(&server->listener, pool, host, port, error) ||
        !check_admin_routes(server, options, host, error)) {
        http_server_destroy(server);
        return NULL;
    }
    page_rules_set_address(&server->dispatcher.access.pages, host,
                           server->listener.is_loopback && !pool->tls);
    snprintf(server->url, sizeof server->url, strchr(host, ':') ? "%s://[%s]:%d" : "%s://%s:%d",
             pool->tls ? "https" : "http", host, server->listener.port);
    if (!server->listener.is_loopback && options->keys.count == 0)
        log_warning("anyone who can reach %s may use this server; set --api-key or TRIREME_API_KEY",
                    server->url);
    return server;
}

void http_server_destroy(struct http_server *server)
{
    listener_close(&server->listener);
    connections_close(&server->pool);
    channel_free_tls(server->pool.tls);
    access_free(&server->dispatcher.access);
    free(server);
}

void http_server_use_senders(struct http_server *server, int32_t count)
{
    senders_grow(server->pool.senders, count);
}

const char *http_server_url(const struct http_server *server)
{
    return server->url;
}
