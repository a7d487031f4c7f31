#include "coordinator/http/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/numbers.h"

#define BACKLOG 4096
#define ACCEPTS_PER_TURN 256
#define USUAL_PLACES 8192
/* Connections beyond --max-connections: idle ones, health checks, and those that are being refused. */
#define SPARE_CONNECTIONS 8192
/* A connection that has sent no request for this long may be closed to make room. */
#define UNUSED_SECONDS 1.0
#define PAUSE_SECONDS 0.02
#define SECONDS_BETWEEN_WARNINGS 60

/* The limit can change while the server runs. */
static int32_t descriptors_for_clients(void)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    int32_t all = (int32_t)MIN(limit.rlim_cur, (rlim_t)INT32_MAX);
    return all - MIN(all / 2, 64 + all / 8);
}

static void settle_places(struct http_limits *limits)
{
    machine_allow_many_connections();
    int32_t most = MAX(descriptors_for_clients() / 4 * 3, 1);
    if (limits->connections > most)
        log_warning("--max-connections is lowered to %d by the limit of open files; raise `ulimit -Hn`",
                    most);
    limits->connections = MIN(limits->connections ? limits->connections : USUAL_PLACES, most);
}

/* Otherwise the pending connection would wake the loop again at once, for ever. */
static void pause_accepting(struct listener *listener, const char *reason)
{
    if (!listener->warned_at || clock_seconds() - listener->warned_at > SECONDS_BETWEEN_WARNINGS) {
        log_warning("new connections wait, with %d open: %s", listener->pool->count, reason);
        listener->warned_at = clock_seconds();
    }
    struct timeval pause = clock_timeval(PAUSE_SECONDS);
    event_del(listener->readable);
    event_add(listener->resume, &pause);
}

static void resume_accepting(evutil_socket_t unused, short events, void *listener)
{
    (void)unused, (void)events;
    event_add(((struct listener *)listener)->readable, NULL);
}

/* Returns false, with errno set, if no connection was accepted. */
static bool accept_one(struct listener *listener)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    int socket = accept4(listener->socket, (struct sockaddr *)&address, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket < 0)
        return false;
    char host[INET6_ADDRSTRLEN] = "";
    char port[8] = "";
    char peer[sizeof host + sizeof port + 4];
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(peer, sizeof peer, address.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    connections_add(listener->pool, socket, peer);
    return true;
}

static void on_connection(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct listener *listener = argument;
    struct connections *pool = listener->pool;
    int32_t most = MIN(descriptors_for_clients(), pool->limits.connections + SPARE_CONNECTIONS);
    if (pool->count >= most && !connections_evict(pool, UNUSED_SECONDS)) {
        pause_accepting(listener, "that is all that --max-connections and the limit of open files allow");
        return;
    }
    for (int i = 0; i < ACCEPTS_PER_TURN && pool->count < most; i++) {
        if (accept_one(listener))
            continue;
        int cause = errno;
        bool is_short = cause == EMFILE || cause == ENFILE || cause == ENOBUFS || cause == ENOMEM;
        if (is_short && !connections_evict(pool, UNUSED_SECONDS))
            pause_accepting(listener, strerror(cause));
        return;
    }
}

static int bind_to(const struct addrinfo *address)
{
    int bound = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bound < 0)
        return -1;
    setsockopt(bound, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    /* Accepted sockets inherit these options: each token is sent at once, and a vanished host is noticed. */
    setsockopt(bound, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(bound, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    if (bind(bound, address->ai_addr, address->ai_addrlen) == 0 && listen(bound, BACKLOG) == 0)
        return bound;
    int cause = errno;
    close(bound);
    errno = cause;
    return -1;
}

static int listen_on(const char *host, int port, struct error *error)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int status = getaddrinfo(
        host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE}, &addresses);
    if (status != 0) {
        error_format(error, "cannot listen on %s: %s; check --host", host, gai_strerror(status));
        return -1;
    }
    /* Prefer a name's IPv4 address, which most clients try. */
    CHECK(addresses);
    const struct addrinfo *chosen = addresses;
    for (const struct addrinfo *address = addresses; address && chosen->ai_family != AF_INET;
         address = address->ai_next)
        chosen = address->ai_family == AF_INET ? address : chosen;
    int bound = bind_to(chosen);
    if (bound < 0)
        error_format(error, "cannot listen on %s port %d: %s; choose another %s", host, port, strerror(errno),
                     errno == EADDRNOTAVAIL ? "--host" : "--port");
    freeaddrinfo(addresses);
    return bound;
}

bool listener_open(struct listener *listener, struct connections *pool, const char *host, int port,
                   struct error *error)
{
    *listener = (struct listener){.pool = pool, .socket = listen_on(host, port, error)};
    if (listener->socket < 0)
        return false;
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } address = {.six = {0}};
    CHECK(getsockname(listener->socket, &address.any, &(socklen_t){sizeof address}) == 0);
    bool is_six = address.any.sa_family == AF_INET6;
    listener->port = ntohs(is_six ? address.six.sin6_port : address.four.sin_port);
    listener->is_loopback = is_six ? IN6_IS_ADDR_LOOPBACK(&address.six.sin6_addr)
                                   : ntohl(address.four.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    settle_places(&pool->limits);
    listener->readable =
        event_new(pool->loop, listener->socket, EV_READ | EV_PERSIST, on_connection, listener);
    listener->resume = evtimer_new(pool->loop, resume_accepting, listener);
    CHECK(listener->readable && listener->resume && event_add(listener->readable, NULL) == 0);
    return true;
}

void listener_close(struct listener *listener)
{
    if (!listener->readable)
        return;
    event_free(listener->readable);
    event_free(listener->resume);
    close(listener->socket);
}
