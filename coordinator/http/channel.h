/* The bytes of one non-blocking socket, plain or through TLS. */
#pragma once

#include <openssl/types.h>
#include <sys/types.h>

#include "base/error.h"
#include "coordinator/http/options.h"

struct channel {
    int socket; /* -1 once closed */
    SSL *tls;   /* may be NULL */
};

/* What a read or a write gives in place of a count. */
enum {
    CHANNEL_ENDED = 0, /* the peer will send no more */
    CHANNEL_AWAITS_INPUT = -1,
    CHANNEL_AWAITS_ROOM = -2, /* a read too, in a handshake */
    CHANNEL_BROKEN = -3,
    CHANNEL_NOT_TLS = -4, /* the peer speaks plain HTTP, and from now on so does the channel */
};

enum channel_handshake {
    HANDSHAKE_AHEAD,
    HANDSHAKE_BEGUN,
    HANDSHAKE_OVER, /* or there is none */
};

/* Leaves `*context` NULL if the options name no certificate. */
bool channel_load_tls(const struct http_options *options, SSL_CTX **context, struct error *error);
void channel_free_tls(SSL_CTX *context);

/* Takes the socket. `context` may be NULL. */
struct channel channel_open(int socket, SSL_CTX *context);
/* Reads move it on. */
enum channel_handshake channel_handshake(const struct channel *channel);
/* `room` is at least 16 KiB, a whole TLS record, so that nothing waits where the loop cannot see it. */
ssize_t channel_read(struct channel *channel, char *bytes, size_t room);
/* After CHANNEL_AWAITS_ROOM the next write must begin with the same bytes, up to 16 KiB of them. */
ssize_t channel_write(struct channel *channel, const char *bytes, size_t length);
/* Tells the peer that nothing follows. Reads after this are only good for dropping. */
void channel_end_output(struct channel *channel);
/* `abruptly` also drops what the kernel still holds for the peer. */
void channel_close(struct channel *channel, bool abruptly);
