/* Clients' connections: each reads one request at a time and sends its answer, within the limits of time and
 * memory. Loop thread only. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "coordinator/http/budget.h"
#include "coordinator/http/channel.h"
#include "coordinator/http/request.h"
#include "coordinator/http/turns.h"

/* A body up to this size is never refused for what others hold. */
enum {
    HTTP_SMALL_BYTES = 64 * 1024
};

struct connection;

struct connection_events {
    /* The head has come. This may begin the answer, and then the body is not read. */
    void (*on_head)(void *context, struct connection *connection);
    /* These two must begin the answer. */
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
    TAILQ_HEAD(, connection) spare; /* those that hold no place, the longest unused first */
    struct turns due;               /* those with input to parse, or to be closed */
    struct turns handshakes;
    int32_t count;
    int32_t places_taken;
    struct budget budget;
};

void connections_init(struct connections *pool);
/* Takes the socket. */
void connections_add(struct connections *pool, int socket, const char *peer);
/* Closes one that holds no place and has not been used for `seconds`, if there is one. */
bool connections_evict(struct connections *pool, double seconds);
void connections_close(struct connections *pool);
/* How many of the process's requests still lack an answer, or have one that has not all been sent. */
size_t connections_unanswered(void);

/* It lasts until the answer ends. */
struct http_request *connection_request(struct connection *connection);
const char *connection_peer(const struct connection *connection);
/* For what the handler holds. It is settled when the answer ends. */
struct budget_account *connection_account(struct connection *connection);
/* From `on_head`: counts the request against the limits until its answer has been sent. */
bool connection_take_place(struct connection *connection, struct http_fault *fault);

/* From the first of these two calls to the second the connection exists, even if its client leaves. */
void connection_begin_answer(struct connection *connection);
void connection_end_answer(struct connection *connection);
/* Whether another request may follow, unless the answer itself rules that out with `closes`. */
bool connection_keep_alive(struct connection *connection, bool closes);
bool connection_is_lost(const struct connection *connection);
/* `on_lost` runs from the loop, once. From now on a client that ends its input counts as gone. */
void connection_watch(struct connection *connection, void (*on_lost)(void *context), void *context);

/* These send what the socket takes, and keep the rest. The second frees `bytes`. */
void connection_send(struct connection *connection, const char *bytes, size_t length);
void connection_send_and_free(struct connection *connection, struct buffer *bytes);
/* For a stream: drops a client that has fallen too far behind. */
void connection_check_backlog(struct connection *connection);
