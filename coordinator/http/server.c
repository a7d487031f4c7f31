#include "coordinator/http/server.h"

#include <errno.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"

#define MAX_BODY_BYTES (64 * MIB)
#define MAX_HEADER_BYTES (64 * KIB)
#define BACKLOG 4096

struct http_server {
    struct evhttp *http;
    struct evconnlistener *listener;
    struct event *resume;
    struct http_site site;
    char url[320];
};

/* libevent gives a listener's error callback no context of its own. A process has one server. */
static struct http_server *only_server;

static bool path_fits(const char *pattern, const char *path)
{
    const char *star = strchr(pattern, '*');
    if (!star)
        return strcmp(pattern, path) == 0;
    size_t length = strlen(path);
    return length >= strlen(pattern) && strncmp(pattern, path, (size_t)(star - pattern)) == 0 &&
           strcmp(star + 1, path + length - strlen(star + 1)) == 0;
}

static char *path_argument(const char *pattern, const char *path)
{
    const char *star = strchr(pattern, '*');
    if (!star)
        return NULL;
    char *encoded = memory_duplicate_string(path + (star - pattern));
    encoded[strlen(encoded) - strlen(star + 1)] = '\0';
    size_t length;
    char *decoded = evhttp_uridecode(encoded, 0, &length);
    CHECK(decoded);
    bool has_nul = strlen(decoded) != length;
    free(has_nul ? decoded : encoded);
    return has_nul ? encoded : decoded;
}

/* The path's route for this method, or else for another, or else NULL. */
static const struct http_route *find_route(const struct http_site *site, const char *path,
                                           enum evhttp_cmd_type method)
{
    const struct http_route *found = NULL;
    for (const struct http_route *route = site->routes; route < site->routes + site->route_count; route++)
        if (found ? route->method == method && strcmp(route->path, found->path) == 0
                  : path_fits(route->path, path))
            found = route;
    return found;
}

static void dispatch(struct evhttp_request *request, void *argument)
{
    const struct http_site *site = &((struct http_server *)argument)->site;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    path = path ? path : "";
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    method = method == EVHTTP_REQ_HEAD ? EVHTTP_REQ_GET : method;
    const struct http_route *route = find_route(site, path, method);
    struct http_exchange *exchange =
        http_exchange_open(request, route, route ? path_argument(route->path, path) : NULL, site->observer);
    if (route && route->method == method) {
        route->handle(site->context, exchange);
        return;
    }

    struct error reason;
    if (route) {
        bool gets = find_route(site, path, EVHTTP_REQ_GET)->method == EVHTTP_REQ_GET;
        bool posts = find_route(site, path, EVHTTP_REQ_POST)->method == EVHTTP_REQ_POST;
        const char *allowed = !posts ? "GET" : gets ? "GET, POST" : "POST";
        http_add_header(exchange, "Allow", "%s", allowed);
        error_format(&reason, "%.200s takes only %s requests", path, allowed);
    } else {
        error_format(&reason, "there is no route %.200s", path);
    }
    site->refuse(exchange, route ? HTTP_BADMETHOD : HTTP_NOTFOUND, reason.message);
}

static void resume_accepting(evutil_socket_t unused, short events, void *listener)
{
    (void)unused, (void)events;
    evconnlistener_enable(listener);
}

/* With no descriptor left, the waiting connection would wake the loop again at once, for ever. */
static void pause_accepting(struct evconnlistener *listener, void *unused)
{
    (void)unused;
    log_warning("cannot accept a connection: %s; trying again in a second", strerror(errno));
    evconnlistener_disable(listener);
    event_add(only_server->resume, &(struct timeval){.tv_sec = 1});
}

static struct evconnlistener *listen_on(struct event_base *loop, const char *host, int port,
                                        struct error *error)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int status = getaddrinfo(
        host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE}, &addresses);
    if (status != 0) {
        error_format(error, "cannot listen on %s: %s; check --host", host, gai_strerror(status));
        return NULL;
    }
    /* Of a name's addresses, IPv4 is the one that most clients try. */
    CHECK(addresses);
    const struct addrinfo *chosen = addresses;
    for (const struct addrinfo *address = addresses; address && chosen->ai_family != AF_INET;
         address = address->ai_next)
        chosen = address->ai_family == AF_INET ? address : chosen;
    struct evconnlistener *listener = evconnlistener_new_bind(
        loop, NULL, NULL, LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, BACKLOG,
        chosen->ai_addr, (int)chosen->ai_addrlen);
    if (!listener)
        error_format(error, "cannot listen on %s port %d: %s; choose another %s", host, port, strerror(errno),
                     errno == EADDRNOTAVAIL ? "--host" : "--port");
    freeaddrinfo(addresses);
    return listener;
}

struct http_server *http_server_create(struct event_base *loop, const char *host, int port,
                                       struct http_site site, struct error *error)
{
    struct evconnlistener *listener = listen_on(loop, host, port, error);
    if (!listener)
        return NULL;
    struct http_server *server = only_server = memory_new(1, sizeof *server);
    *server = (struct http_server){.http = evhttp_new(loop),
                                   .listener = listener,
                                   .resume = evtimer_new(loop, resume_accepting, listener),
                                   .site = site};
    CHECK(server->http && server->resume && evhttp_bind_listener(server->http, listener));
    evconnlistener_set_error_cb(listener, pause_accepting);
    evhttp_set_gencb(server->http, dispatch, server);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_max_body_size(server->http, MAX_BODY_BYTES);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_flags(server->http, EVHTTP_SERVER_LINGERING_CLOSE);
    evhttp_set_default_content_type(server->http, NULL);

    /* Accepted sockets inherit this, so that each token leaves at once. */
    int socket = evconnlistener_get_fd(listener);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));

    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char service[16] = "";
    if (getsockname(socket, (struct sockaddr *)&address, &size) == 0)
        getnameinfo((struct sockaddr *)&address, size, NULL, 0, service, sizeof service, NI_NUMERICSERV);
    snprintf(server->url, sizeof server->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host,
             service);
    return server;
}

void http_server_destroy(struct http_server *server)
{
    event_free(server->resume);
    evhttp_free(server->http);
    free(server);
    only_server = NULL;
}

const char *http_server_url(const struct http_server *server)
{
    return server->url;
}
