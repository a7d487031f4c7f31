#include "comm/link/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "comm/link/greeting.h"

#define BACKLOG 4096
#define CONNECT_MILLISECONDS 5000

struct endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
};

struct endpoints {
    struct endpoint items[64];
    size_t count;
};

bool link_address_is_local(const char *address)
{
    return address[0] == '@';
}

static bool add_local_endpoint(struct endpoints *found, const char *address, struct error *error)
{
    struct endpoint endpoint = {.local.sun_family = AF_UNIX};
    size_t length = strlen(address);
    if (length > sizeof endpoint.local.sun_path)
        return FAIL(error, "the link address %s is too long", address);
    memcpy(endpoint.local.sun_path + 1, address + 1, length - 1);
    endpoint.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);
    found->items[found->count++] = endpoint;
    return true;
}

/* Modifies `address`. */
static bool add_endpoints(struct endpoints *found, char *address, struct error *error)
{
    if (link_address_is_local(address))
        return add_local_endpoint(found, address, error);
    char *colon = strrchr(address, ':');
    if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "0123456789")] ||
        strtol(colon + 1, NULL, 10) > 65535)
        return FAIL(error, "\"%s\" is no link address; one looks like HOST:PORT", address);
    *colon = '\0';
    if (address[0] == '[' && colon[-1] == ']')
        address++, colon[-1] = '\0';
    struct addrinfo *list;
    int status = getaddrinfo(*address ? address : "0.0.0.0", colon + 1,
                             &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (status != 0)
        return FAIL(error, "cannot find the host %s: %s", address, gai_strerror(status));
    for (const struct addrinfo *next = list; next && found->count < COUNT_OF(found->items);
         next = next->ai_next) {
        struct endpoint *endpoint = &found->items[found->count++];
        memcpy(&endpoint->v6, next->ai_addr, endpoint->size = next->ai_addrlen);
    }
    freeaddrinfo(list);
    return true;
}

static bool find_endpoints(const char *addresses, struct endpoints *found, struct error *error)
{
    char *copy = memory_duplicate_string(addresses);
    bool ok = true;
    found->count = 0;
    for (char *rest = copy; ok && rest && found->count < COUNT_OF(found->items);)
        ok = add_endpoints(found, strsep(&rest, ","), error);
    free(copy);
    return ok;
}

/* Appends "HOST:PORT", if there is room for it. */
static void spell(struct link_address *out, const struct endpoint *endpoint)
{
    char host[NI_MAXHOST] = "";
    char port[NI_MAXSERV] = "";
    getnameinfo(&endpoint->any, endpoint->size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    size_t used = strlen(out->text);
    size_t room = sizeof out->text - used;
    if ((size_t)snprintf(out->text + used, room, strchr(host, ':') ? "%s[%s]:%s" : "%s%s:%s", used ? "," : "",
                         host, port) >= room)
        out->text[used] = '\0';
}

/* Loopback is left out unless it is all there is: on another host it would lead to another program. */
static void spell_interfaces(struct link_address *out, struct endpoint endpoint)
{
    struct ifaddrs *list = NULL;
    getifaddrs(&list);
    for (const struct ifaddrs *next = list; next; next = next->ifa_next) {
        if (next->ifa_addr && next->ifa_addr->sa_family == AF_INET &&
            (next->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP) {
            endpoint.v4.sin_addr = ((const struct sockaddr_in *)next->ifa_addr)->sin_addr;
            spell(out, &endpoint);
        }
    }
    freeifaddrs(list);
    endpoint.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (!out->text[0])
        spell(out, &endpoint);
}

static int open_socket(const struct endpoint *endpoint)
{
    int descriptor = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (descriptor >= 0 && endpoint->any.sa_family != AF_UNIX) {
        setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    }
    return descriptor;
}

int link_listen(const char *address, struct link_address *reachable, struct error *error)
{
    if (address)
        snprintf(reachable->text, sizeof reachable->text, "%s", address);
    else
        snprintf(reachable->text, sizeof reachable->text, "@trireme-%016" PRIx64, link_new_group());
    struct endpoints found;
    if (!find_endpoints(reachable->text, &found, error))
        return -1;
    /* Of a name's addresses, IPv4 is the one that most hosts reach. */
    struct endpoint endpoint = found.items[0];
    for (size_t i = 1; i < found.count && endpoint.any.sa_family == AF_INET6; i++)
        endpoint = found.items[i].any.sa_family == AF_INET ? found.items[i] : endpoint;

    int listener = open_socket(&endpoint);
    if (listener < 0 || bind(listener, &endpoint.any, endpoint.size) != 0 || listen(listener, BACKLOG) != 0 ||
        getsockname(listener, &endpoint.any, &endpoint.size) != 0) {
        error_format(error, "cannot listen for shards on %s: %s%s", reachable->text, strerror(errno),
                     address ? "; choose another --link-listen or --master-port" : "");
        if (listener >= 0)
            close(listener);
        return -1;
    }
    if (endpoint.any.sa_family == AF_UNIX)
        return listener;
    reachable->text[0] = '\0';
    if (endpoint.any.sa_family == AF_INET && endpoint.v4.sin_addr.s_addr == htonl(INADDR_ANY))
        spell_interfaces(reachable, endpoint);
    else
        spell(reachable, &endpoint);
    return listener;
}

int link_accept(int listener, struct link_address *peer)
{
    struct endpoint endpoint = {.size = sizeof endpoint.local};
    int descriptor = accept4(listener, &endpoint.any, &endpoint.size, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (descriptor < 0)
        return -1;
    if (endpoint.any.sa_family != AF_UNIX) {
        peer->text[0] = '\0';
        spell(peer, &endpoint);
        return descriptor;
    }
    struct ucred user;
    socklen_t size = sizeof user;
    if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &user, &size) != 0 || user.uid != geteuid()) {
        close(descriptor);
        errno = EACCES;
        return -1;
    }
    snprintf(peer->text, sizeof peer->text, "pid %d", user.pid);
    return descriptor;
}

/* Returns the first of `attempts` to connect, and takes it off the list. If none does, returns -1 with the
 * last failure in `*reason`. */
static int first_connected(struct pollfd *attempts, size_t count, size_t pending, int *reason)
{
    while (pending > 0 && poll(attempts, count, CONNECT_MILLISECONDS) > 0) {
        for (struct pollfd *attempt = attempts; attempt < attempts + count; attempt++) {
            if (!attempt->revents)
                continue;
            int descriptor = attempt->fd;
            attempt->fd = -1;
            pending--;
            if (getsockopt(descriptor, SOL_SOCKET, SO_ERROR, reason, &(socklen_t){sizeof *reason}) == 0 &&
                !*reason)
                return descriptor;
            close(descriptor);
        }
    }
    *reason = pending ? ETIMEDOUT : *reason;
    return -1;
}

int link_connect(const char *addresses, struct error *error)
{
    struct endpoints found;
    if (!find_endpoints(addresses, &found, error))
        return -1;
    struct pollfd attempts[COUNT_OF(found.items)];
    size_t count = 0;
    int reason = 0;
    for (const struct endpoint *endpoint = found.items; endpoint < found.items + found.count; endpoint++) {
        int descriptor = open_socket(endpoint);
        if (descriptor >= 0 &&
            (connect(descriptor, &endpoint->any, endpoint->size) == 0 || errno == EINPROGRESS)) {
            attempts[count++] = (struct pollfd){.fd = descriptor, .events = POLLOUT};
            continue;
        }
        reason = errno;
        if (descriptor >= 0)
            close(descriptor);
    }
    int connected = first_connected(attempts, count, count, &reason);
    for (size_t i = 0; i < count; i++)
        if (attempts[i].fd >= 0)
            close(attempts[i].fd);
    if (connected >= 0)
        fcntl(connected, F_SETFL, 0);
    else
        error_format(error, "cannot reach the coordinator at %s: %s", addresses, strerror(reason));
    return connected;
}

bool link_check_address(const char *addresses, struct error *error)
{
    return link_address_is_local(addresses) || (strchr(addresses, ':') && !strchr(addresses, '/')) ||
           FAIL(error, "\"%s\" is no link address; one looks like HOST:PORT", addresses);
}

void link_limit_reads(int socket, double seconds)
{
    struct timeval limit = clock_timeval(seconds);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

void link_limit_silence(int socket, double seconds)
{
    setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &(unsigned){(unsigned)(1000 * seconds)},
               sizeof(unsigned));
}

void link_keep_alive(int socket, int seconds)
{
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){MAX(seconds / 3, 1)}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &(int){1}, sizeof(int));
    link_limit_silence(socket, seconds);
}

bool link_send(int socket, const struct buffer *frames)
{
    for (size_t sent = 0; sent < frames->length;) {
        ssize_t count = send(socket, frames->data + sent, frames->length - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        sent += count > 0 ? (size_t)count : 0;
    }
    return true;
}

bool link_send_frame(int socket, enum link_frame frame, const void *payload, size_t length)
{
    struct buffer out = {0};
    size_t start = link_begin_frame(&out, frame);
    buffer_append(&out, payload, length);
    link_end_frame(&out, start);
    bool sent = link_send(socket, &out);
    buffer_free(&out);
    return sent;
}

static bool receive_all(int socket, void *target, size_t length)
{
    for (size_t received = 0; received < length;) {
        ssize_t count = recv(socket, (char *)target + received, length - received, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        received += count > 0 ? (size_t)count : 0;
    }
    return true;
}

enum link_frame link_receive(int socket, size_t most, struct buffer *payload)
{
    struct link_header header;
    buffer_truncate(payload, 0);
    bool ok = receive_all(socket, &header, sizeof header) && header.length <= most &&
              receive_all(socket, buffer_extend(payload, header.length), header.length);
    return ok ? (enum link_frame)header.frame : LINK_CLOSED;
}

bool link_is_readable(int socket)
{
    return poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, 0) > 0;
}
