/* Reads and writes one non-blocking socket, plain or through TLS. */
#pragma once

#include <openssl/types.h>
#include <sys/types.h>

#include "base/error.h"
#include "coordinator/http/options.h"

struct channel {
    int socket; /* -1 once closed */
    SSL *tls;   /* may be NULL */
};

/* What a read or a write returns in place of a byte count. */
enum {
    CHANNEL_ESTABLISHED = 1, /* only from a handshake */
    CHANNEL_ENDED = 0,       /* the peer will send no more */
    CHANNEL_AWAITS_INPUT = -1,
    CHANNEL_AWAITS_ROOM = -2, /* a read can return this too, when TLS has to answer the peer */
    CHANNEL_BROKEN = -3,
    CHANNEL_NOT_TLS = -4, /* the peer speaks plain HTTP, so the channel has switched to that */
};

/* Leaves `*context` NULL if the options name no certificate. */
bool channel_load_tls(const struct http_options *options, SSL_CTX **context, struct error *error);
void channel_free_tls(SSL_CTX *context);

/* Takes ownership of the socket. `context` is NULL for plain HTTP. */
struct channel channel_open(int socket, SSL_CTX *context);
/* Takes the TLS handshake as far as it can go without waiting. It must end before any read or write. */
int channel_shake_hands(struct channel *channel);
bool channel_has_begun_handshake(const struct channel *channel);
/* `room` must be at least 16 KiB, a whole TLS record, so that no data stays in OpenSSL, where the event loop
 * cannot see it. */
ssize_t channel_read(struct channel *channel, char *bytes, size_t room);
/* After CHANNEL_AWAITS_ROOM, the next write must begin with the same bytes, up to 16 KiB of them. */
ssize_t channel_write(struct channel *channel, const char *bytes, size_t length);
/* Tells the peer that no more output follows. Data read after this can only be discarded. */
void channel_end_output(struct channel *channel);
/* `abruptly` also drops what the kernel still holds for the peer. */
void channel_close(struct channel *channel, bool abruptly);
