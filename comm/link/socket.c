#include "comm/link/socket.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int open_socket(const char *address, bool listening, struct error *error)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    size_t length = strlen(address);
    if (address[0] != '@' || length > sizeof name.sun_path) {
        error_format(error, "%s is no link address; one looks like @NAME", address);
        return -1;
    }
    memcpy(name.sun_path + 1, address + 1, length - 1);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);

    int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | (listening ? SOCK_NONBLOCK : 0), 0);
    if (descriptor >= 0 &&
        (listening ? bind(descriptor, (struct sockaddr *)&name, size) == 0 && listen(descriptor, 8) == 0
                   : connect(descriptor, (struct sockaddr *)&name, size) == 0))
        return descriptor;
    error_format(error, "cannot %s %s: %s", listening ? "listen on" : "reach the coordinator at", address,
                 strerror(errno));
    if (descriptor >= 0)
        close(descriptor);
    return -1;
}

int link_listen(struct link_address *address, struct error *error)
{
    uint64_t name;
    CHECK(getrandom(&name, sizeof name, 0) == sizeof name);
    snprintf(address->text, sizeof address->text, "@trireme-%016" PRIx64, name);
    return open_socket(address->text, true, error);
}

int link_accept(int listener)
{
    int descriptor = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (descriptor >= 0 &&
        (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())) {
        close(descriptor);
        return -1;
    }
    return descriptor;
}

int link_connect(const char *address, struct error *error)
{
    return open_socket(address, false, error);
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

bool link_receive(int socket, enum link_frame frame, struct buffer *payload)
{
    struct link_header header;
    buffer_truncate(payload, 0);
    return receive_all(socket, &header, sizeof header) && header.frame == frame &&
           header.length <= LINK_MAX_PAYLOAD &&
           receive_all(socket, buffer_extend(payload, header.length), header.length);
}

bool link_is_readable(int socket)
{
    return poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, 0) > 0;
}
