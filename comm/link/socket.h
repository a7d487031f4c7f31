/* The link's sockets, and blocking frame I/O for the shards' end. An address is "@NAME", an abstract Unix
 * socket: it leaves no file behind, and only the listener's own user is let in. */
#pragma once

#include <stdbool.h>

#include "comm/link/link.h"

struct link_address {
    char text[64];
};

/* Listens on a fresh address. The three functions return a descriptor, or -1. */
int link_listen(struct link_address *address, struct error *error);
/* Does not wait; also -1 for another user's connection. */
int link_accept(int listener);
int link_connect(const char *address, struct error *error);

/* These are false once the link is closed. */
bool link_send(int socket, const struct buffer *frames);
bool link_send_frame(int socket, enum link_frame frame, const void *payload, size_t length);
/* Replaces the contents of `payload`. Also false for a frame of another kind. */
bool link_receive(int socket, enum link_frame frame, struct buffer *payload);

/* Whether `link_receive` would have something to read, or would find the link closed. */
bool link_is_readable(int socket);
