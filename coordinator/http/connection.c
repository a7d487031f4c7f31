/* A connection's life: its requests, its answers and its end. connection_output.c writes its bytes.
 *
 * A connection is closed only from the event loop, never inside a call that a handler makes. */
#include "coordinator/http/connection_state.h"

#include <event2/buffer.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/prefetch.h"
#include "coordinator/http/handshakers.h"

/* The most that one connection may send us in one turn of the event loop. */
#define READ_BYTES (256 * KIB)
/* A body that arrives at least this fast never runs out of time. */
#define SLOWEST_BYTES_PER_SECOND (32.0 * KIB)
#define RECHECK_SECONDS 0.1

static size_t unanswered;

size_t connections_unanswered(void)
{
    return unanswered;
}

static bool is_open(const struct connection *connection)
{
    return connection->channel.socket >= 0;
}

static void touch(struct connection *connection)
{
    connection->used_at = clock_seconds();
    TAILQ_REMOVE(&connection->pool->spare, connection, spare);
    TAILQ_INSERT_TAIL(&connection->pool->spare, connection, spare);
}

static void postpone(struct connection *connection)
{
    turns_join(&connection->pool->due, &connection->due);
}

static void forget_request(struct connection *connection)
{
    struct connections *pool = connection->pool;
    if (connection->holds_place) {
        pool->places_taken--;
        TAILQ_INSERT_TAIL(&pool->spare, connection, spare);
    }
    budget_give_back(&pool->budget, connection->received);
    connection->received = 0;
    connection->holds_place = connection->has_begun = false;
    http_request_free(&connection->request);
    touch(connection);
}

static void destroy(struct connection *connection)
{
    struct connections *pool = connection->pool;
    forget_request(connection);
    TAILQ_REMOVE(&pool->spare, connection, spare);
    TAILQ_REMOVE(&pool->all, connection, all);
    pool->count--;
    free(connection);
}

/* A connection that is being answered is kept until its answer ends, so that what the handler holds is still
 * counted. */
static void close_now(struct connection *connection)
{
    unanswered -= connection->state == ANSWERING || connection->state == SENDING;
    budget_give_back(&connection->pool->budget, connection->backlog);
    connection->doomed = true;
    if (is_lent(connection))
        senders_recall(connection->pool->senders, &connection->loan);
    turns_leave(&connection->pool->due, &connection->due);
    event_free(connection->readable);
    event_free(connection->writable);
    event_free(connection->timer);
    evbuffer_free(connection->unsent);
    buffer_free(&connection->input);
    if (connection->step)
        handshakers_abandon(connection->pool->handshakers, connection->step);
    else
        channel_close(&connection->channel, connection->abrupt);
    if (connection->state != ANSWERING)
        destroy(connection);
    else if (connection->on_lost)
        connection->on_lost(connection->context);
}

void connection_close_soon(struct connection *connection)
{
    connection->doomed = true;
    event_del(connection->readable);
    event_del(connection->writable);
    event_del(connection->timer);
    postpone(connection);
}

void connection_after_answer(struct connection *connection)
{
    bool is_drained = connection->request.part == HTTP_END && connection->input.length == 0;
    unanswered--;
    forget_request(connection);
    connection->state = connection->keep_alive ? RECEIVING : LINGERING;
    if (!connection->keep_alive) {
        channel_end_output(&connection->channel);
        buffer_free(&connection->input);
    }
    if (connection->input_ended || (!connection->keep_alive && is_drained)) {
        connection_close_soon(connection);
        return;
    }
    const struct http_limits *limits = &connection->pool->limits;
    wake_after(connection->timer, connection->keep_alive ? limits->idle_timeout : limits->receive_timeout);
    CHECK(event_add(connection->readable, NULL) == 0);
    connection->has_begun = connection->input.length > 0;
    if (connection->has_begun)
        postpone(connection);
}

/* Answering */

struct http_request *connection_request(struct connection *connection)
{
    return &connection->request;
}

const char *connection_peer(const struct connection *connection)
{
    return connection->peer;
}

struct budget_account *connection_account(struct connection *connection)
{
    return &connection->account;
}

struct buffer *connection_scratch(struct connection *connection)
{
    return &connection->pool->scratch;
}

void connection_prefetch(const struct connection *connection)
{
    prefetch_bytes(connection, offsetof(struct connection, peer));
}

static bool has_room(const struct connection *connection)
{
    const struct connections *pool = connection->pool;
    size_t missing = connection->request.missing;
    return connection->received + missing <= HTTP_SMALL_BYTES ||
           pool->budget.used + (int64_t)missing <= pool->budget.limit;
}

bool connection_take_place(struct connection *connection, struct http_fault *fault)
{
    struct connections *pool = connection->pool;
    if (pool->places_taken >= pool->limits.connections)
        return HTTP_REFUSE(fault, HTTP_SERVUNAVAIL,
                           "%d connections have requests under way; try again, or raise --max-connections",
                           pool->places_taken);
    /* Unread replies alone may have filled the memory. */
    if (!has_room(connection) || pool->budget.used > pool->budget.limit)
        return HTTP_REFUSE(fault, HTTP_TOO_MANY_REQUESTS, BUDGET_IS_SPENT);
    pool->places_taken++;
    connection->holds_place = true;
    TAILQ_REMOVE(&pool->spare, connection, spare);
    return true;
}

void connection_begin_answer(struct connection *connection)
{
    CHECK(connection->state == RECEIVING);
    unanswered++;
    connection->state = ANSWERING;
    connection->keep_alive = connection->request.keep_alive && connection->request.part == HTTP_END;
    event_del(connection->timer);
}

void connection_end_answer(struct connection *connection)
{
    if (connection->backlog == 0)
        connection_take_back(connection);
    connection->pool->streams -= connection->is_streaming;
    connection->is_streaming = false;
    connection->state = SENDING;
    connection->on_lost = NULL;
    budget_close(&connection->account);
    if (!is_open(connection))
        destroy(connection);
    else if (!connection->doomed && connection->backlog == 0)
        connection_after_answer(connection);
    else
        event_del(connection->readable);
}

bool connection_keep_alive(struct connection *connection, bool closes)
{
    connection->keep_alive &= !closes;
    return connection->keep_alive;
}

bool connection_is_lost(const struct connection *connection)
{
    return connection->doomed;
}

void connection_watch(struct connection *connection, void (*on_lost)(void *context), void *context)
{
    CHECK(is_open(connection) && !connection->on_lost);
    connection->on_lost = on_lost;
    connection->context = context;
    if (connection->input_ended)
        connection_close_soon(connection);
}

/* Receiving */

static void refuse(struct connection *connection, const struct http_fault *fault)
{
    connection->pool->events.on_fault(connection->pool->events.context, connection, fault);
}

static enum http_progress feed(struct connection *connection, struct http_fault *fault)
{
    const char *start = buffer_text(&connection->input);
    const char *at = start + connection->parsed;
    enum http_progress progress = http_request_feed(&connection->request, &connection->pool->limits, &at,
                                                    start + connection->input.length, fault);
    connection->parsed = (size_t)(at - start);
    if (connection->parsed == connection->input.length) {
        buffer_free(&connection->input);
        connection->parsed = 0;
    }
    budget_take(&connection->pool->budget, connection->request.body.length - connection->received);
    connection->received = connection->request.body.length;
    return progress;
}

/* False if the request has been answered instead. */
static bool admit(struct connection *connection)
{
    static const char permission[] = "HTTP/1.1 100 Continue\r\n\r\n";
    connection->pool->events.on_head(connection->pool->events.context, connection);
    if (connection->state != RECEIVING || !connection->request.path)
        return false;
    if (connection->request.awaits_permission && connection->request.part != HTTP_END)
        connection_send(connection, permission, strlen(permission));
    return !connection->doomed;
}

/* Re-arms the receive timeout with the time that the client has left, or gives the client up. */
static void check_sender(struct connection *connection)
{
    double timeout = connection->pool->limits.receive_timeout;
    double allowed = timeout + (double)connection->received / SLOWEST_BYTES_PER_SECOND;
    double left = connection->used_at + allowed - clock_seconds();
    struct http_fault fault = {.status = HTTP_REQUEST_TIMEOUT};
    if (connection->has_begun && left > 0) {
        wake_after(connection->timer, left);
    } else if (!connection->request.path && connection->request.line.length == 0) {
        channel_end_output(&connection->channel);
        connection_close_soon(connection);
    } else {
        error_format(&fault.error,
                     "the request has not all come in %g s; send faster, or raise --receive-timeout",
                     timeout);
        refuse(connection, &fault);
    }
}

static void parse(struct connection *connection)
{
    struct http_fault fault;
    enum http_progress progress = feed(connection, &fault);
    if (progress == HTTP_HEAD_COMPLETE) {
        if (!admit(connection))
            return;
        progress = feed(connection, &fault);
    }
    if (progress == HTTP_FAULT)
        refuse(connection, &fault);
    else if (progress == HTTP_COMPLETE)
        connection->pool->events.on_request(connection->pool->events.context, connection);
    else if (!has_room(connection))
        refuse(connection, &(struct http_fault){HTTP_TOO_MANY_REQUESTS, {BUDGET_IS_SPENT}});
    else
        check_sender(connection);
}

/* A health check does not wait behind the queued requests. */
static void on_input(struct connection *connection)
{
    const char *input = connection->input.data;
    bool begins = !connection->has_begun;
    if (begins)
        touch(connection);
    connection->has_begun = true;
    bool only_looks =
        strncmp(input, "GET ", strlen("GET ")) == 0 || strncmp(input, "HEAD ", strlen("HEAD ")) == 0;
    (begins && only_looks ? parse : postpone)(connection);
}

static void on_input_ended(struct connection *connection)
{
    /* A client may end its input and still wait for the answer, but no long work is done for such a
     * client. */
    if (connection->state != ANSWERING || connection->on_lost) {
        connection_close_soon(connection);
        return;
    }
    connection->input_ended = true;
    event_del(connection->readable);
}

/* Acts on what a read or a handshake returned in place of a byte count. */
static void on_no_input(struct connection *connection, ssize_t outcome)
{
    if (outcome == CHANNEL_ENDED) {
        on_input_ended(connection);
    } else if (outcome == CHANNEL_BROKEN) {
        connection_close_soon(connection);
    } else if (outcome == CHANNEL_AWAITS_ROOM) {
        connection->read_awaits_room = true;
        connection_await_room(connection);
    } else if (outcome == CHANNEL_NOT_TLS) {
        refuse(connection, &(struct http_fault){HTTP_BADREQUEST, {"this port takes only TLS; use https://"}});
    }
}

static void receive(struct connection *connection)
{
    static char bytes[READ_BYTES];
    ssize_t count = channel_read(&connection->channel, bytes, sizeof bytes);
    if (count <= 0) {
        on_no_input(connection, count);
    } else if (connection->state != LINGERING) {
        buffer_append(&connection->input, bytes, (size_t)count);
        if (connection->state == RECEIVING)
            on_input(connection);
    }
}

static void on_handshake_step(void *argument, struct channel channel, int outcome)
{
    struct connection *connection = argument;
    connection->step = NULL;
    connection->channel = channel;
    connection->is_shaking_hands = outcome != CHANNEL_ESTABLISHED && outcome != CHANNEL_NOT_TLS;
    if (connection->doomed)
        return;
    /* A step that lacks room goes on when there is some, whatever the client sends meanwhile. */
    if (outcome != CHANNEL_AWAITS_ROOM)
        CHECK(event_add(connection->readable, NULL) == 0);
    if (outcome != CHANNEL_ESTABLISHED)
        on_no_input(connection, outcome);
}

static void on_readable(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct connection *connection = argument;
    if (connection->due.is_waiting || connection->step || !connection_take_back(connection))
        return;
    if (connection->is_shaking_hands) {
        event_del(connection->readable);
        connection->step = handshakers_submit(connection->pool->handshakers, connection->channel, connection);
    } else if (connection->input.length > 0) {
        /* The next request came before this answer ended. Further ones stay in the socket. */
        event_del(connection->readable);
        wake_after(connection->timer, RECHECK_SECONDS);
    } else {
        receive(connection);
    }
}

static void on_timer(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct connection *connection = argument;
    struct pollfd departure = {.fd = connection->channel.socket, .events = POLLRDHUP};
    if (connection->due.is_waiting)
        return;
    if (connection->state == RECEIVING && !connection->is_shaking_hands)
        check_sender(connection);
    else if (connection->is_shaking_hands || connection->state == LINGERING ||
             (connection->on_lost && poll(&departure, 1, 0) > 0))
        connection_close_soon(connection);
    else if (connection->state == ANSWERING)
        wake_after(connection->timer, RECHECK_SECONDS);
}

/* The pool */

static void catch_up(void *argument)
{
    struct connection *connection = argument;
    (connection->doomed ? close_now : parse)(connection);
}

void connections_init(struct connections *pool)
{
    budget_init(&pool->budget, pool->loop, pool->limits.buffered_bytes);
    turns_init(&pool->due, pool->loop, catch_up);
    pool->handshakers = handshakers_create(pool->loop, on_handshake_step);
    pool->senders = senders_create(pool->loop, connection_on_sent);
    TAILQ_INIT(&pool->all);
    TAILQ_INIT(&pool->spare);
}

void connections_add(struct connections *pool, int socket, const char *peer)
{
    struct connection *connection = memory_new(1, sizeof *connection);
    *connection = (struct connection){
        .pool = pool,
        .account.budget = &pool->budget,
        .channel = channel_open(socket, pool->tls),
        .used_at = clock_seconds(),
        .unsent = evbuffer_new(),
        .readable = event_new(pool->loop, socket, EV_READ | EV_PERSIST, on_readable, connection),
        .writable = event_new(pool->loop, socket, EV_WRITE, connection_on_writable, connection),
        .timer = evtimer_new(pool->loop, on_timer, connection),
        .loan.owner = connection,
        .due.owner = connection,
        .is_shaking_hands = pool->tls,
    };
    CHECK(connection->unsent && connection->readable && connection->writable && connection->timer);
    snprintf(connection->peer, sizeof connection->peer, "%s", peer);
    TAILQ_INSERT_TAIL(&pool->all, connection, all);
    TAILQ_INSERT_TAIL(&pool->spare, connection, spare);
    pool->count++;
    wake_after(connection->timer, pool->limits.receive_timeout);
    CHECK(event_add(connection->readable, NULL) == 0);
    /* If the last turn of the loop was long, the request has arrived meanwhile, and need not wait for another
     * turn. */
    if (!pool->tls)
        receive(connection);
}

bool connections_evict(struct connections *pool, double seconds)
{
    struct connection *connection = TAILQ_FIRST(&pool->spare);
    while (connection && connection->state == ANSWERING)
        connection = TAILQ_NEXT(connection, spare);
    if (!connection || clock_seconds() - connection->used_at < seconds)
        return false;
    close_now(connection);
    return true;
}

void connections_close(struct connections *pool)
{
    for (struct connection *connection = TAILQ_FIRST(&pool->all), *next; connection; connection = next) {
        next = TAILQ_NEXT(connection, all);
        if (is_open(connection))
            close_now(connection);
    }
    handshakers_destroy(pool->handshakers);
    senders_destroy(pool->senders);
    buffer_free(&pool->scratch);
    turns_free(&pool->due);
    budget_free(&pool->budget);
}
