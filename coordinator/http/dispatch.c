#include "coordinator/http/dispatch.h"

#include <stdlib.h>
#include <string.h>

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

static enum evhttp_cmd_type method_of(const struct http_request *request)
{
    return request->method == EVHTTP_REQ_HEAD ? EVHTTP_REQ_GET : request->method;
}

static const struct http_route *route_of(const struct dispatcher *dispatcher,
                                         const struct http_request *request)
{
    return find_route(&dispatcher->site, access_path(&dispatcher->access, request), method_of(request));
}

static struct http_exchange *open_exchange(const struct dispatcher *dispatcher, struct connection *connection)
{
    const struct http_request *request = connection_request(connection);
    const struct http_route *route = route_of(dispatcher, request);
    char *argument = route ? path_argument(route->path, access_path(&dispatcher->access, request)) : NULL;
    return http_exchange_open(connection, route, argument, dispatcher->site.observer);
}

static void on_fault(void *context, struct connection *connection, const struct http_fault *fault)
{
    const struct dispatcher *dispatcher = context;
    struct http_exchange *exchange = open_exchange(dispatcher, connection);
    access_allow_origin(&dispatcher->access, exchange);
    if (fault->status == HTTP_UNAUTHORIZED)
        http_add_header(exchange, "WWW-Authenticate", "Bearer");
    dispatcher->site.refuse(exchange, fault->status, fault->error.message);
}

static void answer_preflight(const struct dispatcher *dispatcher, struct connection *connection)
{
    struct http_exchange *exchange = open_exchange(dispatcher, connection);
    if (access_allow_origin(&dispatcher->access, exchange))
        access_answer_preflight(exchange);
    else
        dispatcher->site.refuse(exchange, HTTP_NOT_ALLOWED,
                                "the page's origin is not in this server's --allowed-origins");
}

/* Runs before any of the body is stored, so that a client without a key cannot fill the memory. A GET needs
 * no place, so an operator can still look at a server that is full. */
static void on_head(void *context, struct connection *connection)
{
    const struct dispatcher *dispatcher = context;
    const struct http_request *request = connection_request(connection);
    if (access_is_preflight(request)) {
        answer_preflight(dispatcher, connection);
        return;
    }
    const struct http_route *route = route_of(dispatcher, request);
    bool is_small = !request->chunked && request->missing <= HTTP_SMALL_BYTES;
    if (is_small && route && route->method == method_of(request) && dispatcher->site.is_open(route))
        return;
    bool only_looks = is_small && method_of(request) == EVHTTP_REQ_GET;
    bool is_keyless = only_looks && route && route->handle == dispatcher->site.keyless;
    const struct http_site *site = &dispatcher->site;
    bool is_admin = route && route >= site->routes + site->route_count - site->admin_route_count;
    struct http_fault fault;
    if (!page_rules_check(&dispatcher->access.pages, request, &fault) ||
        !(is_keyless ||
          (is_admin ? access_check_admin_key : access_check_key)(&dispatcher->access, request, &fault)) ||
        !(only_looks || (is_admin && is_small) || connection_take_place(connection, &fault)))
        on_fault(context, connection, &fault);
}

static void on_request(void *context, struct connection *connection)
{
    const struct dispatcher *dispatcher = context;
    const struct http_site *site = &dispatcher->site;
    const struct http_request *request = connection_request(connection);
    struct http_exchange *exchange = open_exchange(dispatcher, connection);
    const struct http_route *route = http_route_of(exchange);
    access_allow_origin(&dispatcher->access, exchange);
    if (route && route->method == method_of(request)) {
        http_set_key_number(exchange, access_key_number(&dispatcher->access, request));
        route->handle(site->context, exchange);
        return;
    }

    const char *path = access_path(&dispatcher->access, request);
    struct error reason;
    if (route) {
        bool gets = find_route(site, path, EVHTTP_REQ_GET)->method == EVHTTP_REQ_GET;
        bool posts = find_route(site, path, EVHTTP_REQ_POST)->method == EVHTTP_REQ_POST;
        bool deletes = find_route(site, path, EVHTTP_REQ_DELETE)->method == EVHTTP_REQ_DELETE;
        const char *allowed = deletes ? "GET, DELETE" : !posts ? "GET" : gets ? "GET, POST" : "POST";
        http_add_header(exchange, "Allow", "%s", allowed);
        error_format(&reason, "%.200s takes only %s requests", path, allowed);
    } else {
        error_format(&reason, "there is no route %.200s", path);
    }
    site->refuse(exchange, route ? HTTP_BADMETHOD : HTTP_NOTFOUND, reason.message);
}

struct connection_events dispatcher_events(struct dispatcher *dispatcher)
{
    return (struct connection_events){on_head, on_request, on_fault, dispatcher};
}
