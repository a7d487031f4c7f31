/* The link's sockets, and blocking frame I/O for the shards' end.
 *
 * An address is "HOST:PORT" for TCP, or "@NAME" for an abstract Unix socket, which leaves no file behind and
 * lets in only the listener's own user. A shard may be given several, with commas between. */
#pragma once

#include <stdbool.h>

#include "comm/link/link.h"

struct link_address {
    char text[1024];
};

bool link_address_is_local(const char *address);
/* Checks only the form of the addresses, and not whether their hosts exist. */
bool link_check_address(const char *addresses, struct error *error);

/* The next three return a descriptor, or -1. */

/* NULL takes a fresh local address, and port 0 a free one. `reachable` gets what shards should try: for a
 * wildcard, the addresses of all this host's interfaces. */
int link_listen(const char *address, struct link_address *reachable, struct error *error);
/* Does not wait; also -1 for another user's connection to a local address. */
int link_accept(int listener, struct link_address *peer);
/* Tries all addresses at once for a few seconds, and takes the first that answers. */
int link_connect(const char *addresses, struct error *error);

/* After this many seconds without an answer a read fails; 0 waits for ever. */
void link_limit_reads(int socket, double seconds);
/* After this many seconds in which the other host acknowledges nothing, the link counts as closed. */
void link_limit_silence(int socket, double seconds);
/* The same for a link that has no heartbeats: TCP sends its own. */
void link_keep_alive(int socket, int seconds);

/* These are false once the link is closed. */
bool link_send(int socket, const struct buffer *frames);
bool link_send_frame(int socket, enum link_frame frame, const void *payload, size_t length);
/* Replaces the contents of `payload`. A frame longer than `most` bytes gives LINK_CLOSED too. */
enum link_frame link_receive(int socket, size_t most, struct buffer *payload);

/* Whether `link_receive` would have something to read, or would find the link closed. */
bool link_is_readable(int socket);
