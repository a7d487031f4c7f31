/* What connection.c and connection_output.c share. */
#pragma once

#include "base/clock.h"
#include "coordinator/http/connection.h"

enum state {
    RECEIVING,
    ANSWERING,
    SENDING,   /* the rest of an answer that has ended */
    LINGERING, /* discarding input, because closing with unread bytes would destroy the answer in transit */
};

struct connection {
    struct connections *pool;
    struct channel channel;
    struct loan loan;
    size_t backlog; /* the length of `unsent`, kept here because every token asks for it */
    enum state state;
    bool keep_alive;
    bool input_ended;
    bool read_awaits_room;
    bool doomed; /* due to be closed, or closed */
    bool abrupt;
    bool holds_place;
    bool is_streaming;
    double used_at;  /* when it opened, or its last request began or ended */
    bool has_begun;  /* some of the next request has arrived */
    size_t received; /* of the body, counted in the pool's budget */
    struct budget_account account;

    /* Streaming a token uses only the members above. */
    char peer[64];
    struct buffer input;
    size_t parsed; /* of `input` */
    struct http_request request;
    struct evbuffer *unsent;

    struct event *readable;
    struct event *writable;
    struct event *timer;
    void (*on_lost)(void *context);
    void *context;
    TAILQ_ENTRY(connection) all;
    TAILQ_ENTRY(connection) spare;
    struct turn due;
    bool is_shaking_hands;
    struct handshake_step *step; /* while this is set, `channel` belongs to the handshakers */
};

static inline bool is_lent(const struct connection *connection)
{
    return connection->loan.batch;
}

static inline void wake_after(struct event *event, double seconds)
{
    struct timeval wait = clock_timeval(seconds);
    CHECK(event_add(event, &wait) == 0);
}

/* connection.c */

void connection_close_soon(struct connection *connection);
/* All of an answer has been written. */
void connection_after_answer(struct connection *connection);

/* connection_output.c */

/* Waits until the socket is writable, for at most the send timeout. */
void connection_await_room(struct connection *connection);
/* Ends the channel's loan, if it has one. False if the connection is due to be closed. */
bool connection_take_back(struct connection *connection);
/* The callbacks of the senders and of the `writable` event. */
void connection_on_sent(void *argument, struct send_outcome outcome);
void connection_on_writable(evutil_socket_t unused, short events, void *argument);
