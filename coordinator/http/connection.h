/* Client connections. Each reads one request at a time and sends its answer, within the limits of time and
 * memory. A connection with a request under way holds a "place", of which there are --max-connections. Event
 * loop only. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "coordinator/http/budget.h"
#include "coordinator/http/channel.h"
#include "coordinator/http/request.h"
#include "coordinator/http/senders.h"
#include "coordinator/http/turns.h"

/* A body up to this size is never refused because of the memory that other requests hold. */
enum {
    HTTP_SMALL_BYTES = 64 * 1024
};

struct connection;

struct connection_events {
    /* The request line and headers have arrived. This may begin the answer, and then the body is not read. */
    void (*on_head)(void *context, struct connection *connection);
    /* Both of these must begin the answer. */
    void (*on_request)(void *context, struct connection *connection);
    void (*on_fault)(void *context, struct connection *connection, const struct http_fault *fault);
    void *context;
};

/* The owner sets the first four members, and calls connections_init. */
struct connections {
    struct event_base *loop;
    struct http_limits limits;
    SSL_CTX *tls;
    struct connection_events events;

    TAILQ_HEAD(, connection) all;
    TAILQ_HEAD(, connection) spare; /* connections that hold no place, the longest unused first */
    struct turns due;               /* connections that have input to parse, or are to be closed */
    struct handshakers *handshakers;
    int32_t count;
    int32_t places_taken;
    int32_t streams; /* answers that have begun to stream */
    struct senders *senders;
    struct buffer scratch;
    struct budget budget;
};

void connections_init(struct connections *pool);
/* Takes ownership of the socket. */
void connections_add(struct connections *pool, int socket, const char *peer);
/* Closes one connection that holds no place and has been unused for `seconds`, if there is one. */
bool connections_evict(struct connections *pool, double seconds);
void connections_close(struct connections *pool);
/* How many of this process's requests have not been answered in full. */
size_t connections_unanswered(void);

/* The request is valid until its answer ends. */
struct http_request *connection_request(struct connection *connection);
const char *connection_peer(const struct connection *connection);
/* The account for the memory that the handler holds. It is closed when the answer ends. */
struct budget_account *connection_account(struct connection *connection);
/* An empty buffer that all connections share, so that it stays in the CPU's cache. Leave it empty. */
struct buffer *connection_scratch(struct connection *connection);
/* Prefetches the memory that counting and streaming a token will use. */
void connection_prefetch(const struct connection *connection);
/* Call from `on_head`: counts the request against the limits until its answer has been sent. */
bool connection_take_place(struct connection *connection, struct http_fault *fault);

/* Between these two calls the connection is not freed, even if its client leaves. */
void connection_begin_answer(struct connection *connection);
void connection_end_answer(struct connection *connection);
/* Whether another request may follow on this connection. `closes` says that the answer rules that out. */
bool connection_keep_alive(struct connection *connection, bool closes);
bool connection_is_lost(const struct connection *connection);
/* `on_lost` is called once, from the event loop. From now on a client that ends its input counts as gone. */
void connection_watch(struct connection *connection, void (*on_lost)(void *context), void *context);

/* Both send what the socket takes at once, and queue the rest. The second frees `bytes`. */
void connection_send(struct connection *connection, const char *bytes, size_t length);
void connection_send_and_free(struct connection *connection, struct buffer *bytes);
/* Like `connection_send`, for a stream's events. While there are many streams, a sender thread writes them.
 */
void connection_stream(struct connection *connection, const char *bytes, size_t length);
/* For a stream: drops a client that has fallen too far behind. */
void connection_check_backlog(struct connection *connection);
