/* Writes a connection's bytes, and keeps those that its socket does not take at once.
 *
 * While its channel is lent to the sender threads, a connection's further output waits in `unsent`. Whatever
 * else needs the channel calls `connection_take_back` first. */
#include <event2/buffer.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "coordinator/http/connection_state.h"

/* The most that is written to one connection at a time, and how often in one turn of the event loop. */
#define WRITE_BYTES (256 * KIB)
#define WRITES_PER_TURN 16
/* With fewer streams than this, the loop writes their events itself, which is sooner than waking a thread. */
#define STREAMS_FOR_SENDERS 16

static void drop(struct connection *connection, const char *reason)
{
    log_warning("dropped the client at %s, with %s unsent: %s", connection->peer,
                size_text(connection->backlog).text, reason);
    connection->abrupt = true;
    connection_close_soon(connection);
}

/* Returns how many bytes the socket took. */
static size_t write_some(struct connection *connection, const char *bytes, size_t length)
{
    ssize_t count = channel_write(&connection->channel, bytes, MIN(length, WRITE_BYTES));
    if (count == CHANNEL_BROKEN)
        connection_close_soon(connection);
    return (size_t)MAX(count, 0);
}

void connection_await_room(struct connection *connection)
{
    if (!event_pending(connection->writable, EV_WRITE, NULL))
        wake_after(connection->writable, connection->pool->limits.send_timeout);
}

static void count_unsent(struct connection *connection, size_t length)
{
    connection->backlog += length;
    budget_take(&connection->pool->budget, length);
    if (!is_lent(connection))
        connection_await_room(connection);
}

static void drain_unsent(struct connection *connection, size_t length)
{
    evbuffer_drain(connection->unsent, length);
    connection->backlog -= length;
    budget_give_back(&connection->pool->budget, length);
}

/* After a loan, the loop goes on with whatever is still unsent. */
static void resume_sending(struct connection *connection, struct send_outcome outcome)
{
    if (connection->doomed)
        return;
    if (outcome.is_broken) {
        connection_close_soon(connection);
    } else if (outcome.rest_length > 0) {
        CHECK(evbuffer_prepend(connection->unsent, outcome.rest, outcome.rest_length) == 0);
        count_unsent(connection, outcome.rest_length);
    } else if (connection->backlog > 0) {
        connection_await_room(connection);
    }
}

bool connection_take_back(struct connection *connection)
{
    if (is_lent(connection))
        resume_sending(connection, senders_recall(connection->pool->senders, &connection->loan));
    return !connection->doomed;
}

/* Events that came during a loan leave together in the next one. So the further the senders fall behind, the
 * less each token costs them. */
void connection_on_sent(void *argument, struct send_outcome outcome)
{
    struct connection *connection = argument;
    size_t backlog = connection->backlog;
    bool lends_again =
        backlog > 0 && connection->is_streaming && !connection->doomed && outcome.rest_length == 0;
    if (lends_again && senders_write(connection->pool->senders, &connection->loan, &connection->channel,
                                     (const char *)evbuffer_pullup(connection->unsent, -1), backlog))
        drain_unsent(connection, backlog);
    else
        resume_sending(connection, outcome);
}

/* Asking first whether the socket can take the bytes would cost three more system calls for each token. */
void connection_send(struct connection *connection, const char *bytes, size_t length)
{
    if (connection->doomed || length == 0)
        return;
    size_t sent = connection->backlog > 0 || is_lent(connection) ? 0 : write_some(connection, bytes, length);
    if (sent == length || connection->doomed)
        return;
    CHECK(evbuffer_add(connection->unsent, bytes + sent, length - sent) == 0);
    count_unsent(connection, length - sent);
}

void connection_stream(struct connection *connection, const char *bytes, size_t length)
{
    struct connections *pool = connection->pool;
    pool->streams += !connection->is_streaming;
    connection->is_streaming = true;
    bool may_lend = pool->streams >= STREAMS_FOR_SENDERS && !connection->doomed && connection->backlog == 0;
    if (!may_lend || !senders_write(pool->senders, &connection->loan, &connection->channel, bytes, length))
        connection_send(connection, bytes, length);
}

static void free_sent(const void *bytes, size_t length, void *unused)
{
    (void)length, (void)unused;
    free((void *)bytes);
}

void connection_send_and_free(struct connection *connection, struct buffer *bytes)
{
    size_t length = bytes->length;
    if (connection->doomed || length <= WRITE_BYTES) {
        connection_send(connection, bytes->data, length);
        buffer_free(bytes);
        return;
    }
    CHECK(evbuffer_add_reference(connection->unsent, buffer_release(bytes), length, free_sent, NULL) == 0);
    count_unsent(connection, length);
}

/* False if the socket took nothing. */
static bool flush(struct connection *connection)
{
    int writes = 0;
    for (size_t left; writes < WRITES_PER_TURN && (left = connection->backlog); writes++) {
        size_t length = MIN(left, MAX(evbuffer_get_contiguous_space(connection->unsent), HTTP_SMALL_BYTES));
        size_t sent = write_some(connection,
                                 (const char *)evbuffer_pullup(connection->unsent, (ssize_t)length), length);
        if (sent == 0)
            break;
        drain_unsent(connection, sent);
    }
    return writes > 0;
}

void connection_check_backlog(struct connection *connection)
{
    const struct connections *pool = connection->pool;
    /* Bytes that only wait for a loan to end are not the client's fault, so they are offered to it first. */
    if (is_lent(connection) &&
        connection->backlog > MIN((size_t)pool->limits.unsent_bytes, HTTP_SMALL_BYTES) &&
        connection_take_back(connection))
        flush(connection);
    size_t backlog = connection->doomed ? 0 : connection->backlog;
    if (backlog > (size_t)pool->limits.unsent_bytes)
        drop(connection, "that is more than --max-unsent-bytes");
    else if (backlog > HTTP_SMALL_BYTES && pool->budget.used > pool->budget.limit)
        drop(connection, "all clients together hold more than --max-buffered-bytes");
}

/* The kernel reports a socket as writable only when it has much room, so at a timeout a slow reader may still
 * have made progress. */
void connection_on_writable(evutil_socket_t unused, short events, void *argument)
{
    (void)unused;
    struct connection *connection = argument;
    bool moved = connection_take_back(connection) && flush(connection);
    if (connection->doomed)
        return;
    if (connection->read_awaits_room)
        event_active(connection->readable, EV_READ, 0);
    connection->read_awaits_room = false;
    if (connection->backlog == 0) {
        if (connection->state == SENDING)
            connection_after_answer(connection);
    } else if (moved || (events & EV_WRITE)) {
        wake_after(connection->writable, connection->pool->limits.send_timeout);
    } else {
        drop(connection, "it has read nothing for --send-timeout");
    }
}
