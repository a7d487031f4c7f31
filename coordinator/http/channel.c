#include "coordinator/http/channel.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Takes OpenSSL's oldest error, which is the nearest to the cause. */
static const char *tls_problem(void)
{
    unsigned long code = ERR_get_error();
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    ERR_clear_error();
    return reason ? reason : "it is not valid";
}

static bool load_files(SSL_CTX *context, const char *certificate, const char *key, struct error *error)
{
    if (SSL_CTX_use_certificate_chain_file(context, certificate) != 1)
        return FAIL(error, "cannot use --ssl-certfile %s: %s; it must be a PEM certificate, then its chain",
                    certificate, tls_problem());
    /* An empty password keeps OpenSSL from asking the terminal for one. */
    SSL_CTX_set_default_passwd_cb_userdata(context, "");
    return (SSL_CTX_use_PrivateKey_file(context, key, SSL_FILETYPE_PEM) == 1 &&
            SSL_CTX_check_private_key(context) == 1) ||
           FAIL(error,
                "cannot take the private key from %s: %s; --ssl-keyfile must be the certificate's PEM key, "
                "with no password",
                key, tls_problem());
}

bool channel_load_tls(const struct http_options *options, SSL_CTX **context, struct error *error)
{
    const char *certificate = options->certificate_file;
    const char *key = options->private_key_file;
    if (!certificate)
        return !key || FAIL(error, "--ssl-keyfile needs --ssl-certfile");
    *context = SSL_CTX_new(TLS_server_method());
    CHECK(*context && SSL_CTX_set_min_proto_version(*context, TLS1_2_VERSION));
    /* Without renegotiation, a write never has to wait for input. */
    SSL_CTX_set_options(*context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_mode(*context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                   SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_session_cache_mode(*context, SSL_SESS_CACHE_OFF); /* clients keep tickets instead */
    SSL_CTX_set_num_tickets(*context, 1);                         /* a resumed connection gets a new one */
    return load_files(*context, certificate, key ? key : certificate, error);
}

void channel_free_tls(SSL_CTX *context)
{
    SSL_CTX_free(context);
}

struct channel channel_open(int socket, SSL_CTX *context)
{
    struct channel channel = {socket, context ? SSL_new(context) : NULL};
    if (context) {
        CHECK(channel.tls && SSL_set_fd(channel.tls, socket) == 1);
        SSL_set_accept_state(channel.tls);
    }
    return channel;
}

static void leave_tls(struct channel *channel)
{
    if (channel->tls)
        SSL_free(channel->tls);
    channel->tls = NULL;
}

static int tls_outcome(struct channel *channel, int result)
{
    switch (SSL_get_error(channel->tls, result)) {
    case SSL_ERROR_ZERO_RETURN:
        return CHANNEL_ENDED;
    case SSL_ERROR_WANT_READ:
        return CHANNEL_AWAITS_INPUT;
    case SSL_ERROR_WANT_WRITE:
        return CHANNEL_AWAITS_ROOM;
    default:
        if (ERR_GET_REASON(ERR_peek_error()) != SSL_R_HTTP_REQUEST)
            return CHANNEL_BROKEN;
        leave_tls(channel);
        return CHANNEL_NOT_TLS;
    }
}

int channel_shake_hands(struct channel *channel)
{
    ERR_clear_error();
    int result = SSL_do_handshake(channel->tls);
    return result == 1 ? CHANNEL_ESTABLISHED : tls_outcome(channel, result);
}

bool channel_has_begun_handshake(const struct channel *channel)
{
    return !SSL_in_before(channel->tls);
}

ssize_t channel_read(struct channel *channel, char *bytes, size_t room)
{
    if (!channel->tls) {
        ssize_t count = recv(channel->socket, bytes, room, 0);
        return count >= 0 ? count : errno == EAGAIN || errno == EINTR ? CHANNEL_AWAITS_INPUT : CHANNEL_BROKEN;
    }
    size_t total = 0;
    for (size_t count; room - total >= SSL3_RT_MAX_PLAIN_LENGTH; total += count) {
        ERR_clear_error();
        if (SSL_read_ex(channel->tls, bytes + total, room - total, &count) != 1)
            return total ? (ssize_t)total : tls_outcome(channel, 0);
    }
    return (ssize_t)total;
}

ssize_t channel_write(struct channel *channel, const char *bytes, size_t length)
{
    if (!channel->tls) {
        ssize_t count = send(channel->socket, bytes, length, MSG_NOSIGNAL);
        return count >= 0 ? count : errno == EAGAIN || errno == EINTR ? CHANNEL_AWAITS_ROOM : CHANNEL_BROKEN;
    }
    size_t count;
    ERR_clear_error();
    if (SSL_write_ex(channel->tls, bytes, length, &count) == 1)
        return (ssize_t)count;
    return SSL_get_error(channel->tls, 0) == SSL_ERROR_WANT_WRITE ? CHANNEL_AWAITS_ROOM : CHANNEL_BROKEN;
}

void channel_end_output(struct channel *channel)
{
    if (channel->tls)
        SSL_shutdown(channel->tls);
    leave_tls(channel);
    shutdown(channel->socket, SHUT_WR);
}

void channel_close(struct channel *channel, bool abruptly)
{
    if (abruptly)
        setsockopt(channel->socket, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
    leave_tls(channel);
    close(channel->socket);
    channel->socket = -1;
}
