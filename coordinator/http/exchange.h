/* An exchange is one request and its answer. The handler owns it until it calls `http_reply` or
 * `http_stream_end`. It must do so exactly once, even if the client has left, in which case the calls send
 * nothing. Event loop only. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"
#include "coordinator/http/record.h"

struct connection;
struct http_exchange;
struct http_route;

/* Takes ownership of `argument`. It and `route` may be NULL. */
struct http_exchange *http_exchange_open(struct connection *connection, const struct http_route *route,
                                         char *argument, struct http_observer observer);

struct http_record *http_record_of(struct http_exchange *exchange);
const struct http_route *http_route_of(const struct http_exchange *exchange);
/* The decoded text that matched the route's `*`; NULL if the route has none. Valid as long as the
 * exchange. */
const char *http_path_argument(const struct http_exchange *exchange);
/* Tells the server's API keys apart: the place of the request's key among them, from 1. It is 0 on a server
 * without keys. */
size_t http_key_number(const struct http_exchange *exchange);
void http_set_key_number(struct http_exchange *exchange, size_t number);

/* `http_take_body` moves the request's body into `body`, which must be empty. The next two return NULL for an
 * absent query or header. */
void http_take_body(struct http_exchange *exchange, struct buffer *body);
const char *http_query(const struct http_exchange *exchange);
const char *http_header(const struct http_exchange *exchange, const char *name);

bool http_client_left(const struct http_exchange *exchange);
/* `callback` runs from the event loop, never from inside a call below, and may end the exchange. */
void http_on_client_left(struct http_exchange *exchange, void (*callback)(void *context), void *context);

/* One budget, --max-buffered-bytes, covers bodies, unsent replies, and what handlers hold until their
 * exchange ends. `http_hold` fails if the bytes do not fit. `http_hold_more` always succeeds; if it exceeds
 * the budget, the event loop calls the `http_on_no_memory` callbacks of the handlers that hold most, and each
 * must end its exchange. A handler with no callback is left alone. */
bool http_hold(struct http_exchange *exchange, size_t bytes, struct error *error);
void http_hold_more(struct http_exchange *exchange, size_t bytes);
void http_on_no_memory(struct http_exchange *exchange,
                       void (*callback)(void *context, const struct error *reason), void *context);
size_t http_budget_left(const struct http_exchange *exchange);

void http_add_header(struct http_exchange *exchange, const char *name, const char *format, ...)
    PRINTF_LIKE(3);
/* The body is JSON, unless a Content-Type has been added. */
void http_reply(struct http_exchange *exchange, int status, const struct buffer *body);
/* Like `http_reply`, but frees `body`, and so need not copy a large one. */
void http_reply_and_free(struct http_exchange *exchange, int status, struct buffer *body);

/* Sends a server-sent event. The first one also sends status 200 and the headers. `data` must have no line
 * break. */
void http_stream_event(struct http_exchange *exchange, const char *data, size_t length);
/* The same, after an `event:` line if `name_length` is not 0. */
void http_stream_named_event(struct http_exchange *exchange, const char *name, size_t name_length,
                             const char *data, size_t length);
/* Prefetches the memory that `http_hold_more` and `http_stream_event` will use. */
void http_prefetch(const struct http_exchange *exchange);
bool http_stream_started(const struct http_exchange *exchange);
/* Promises that the stream ends in this turn of the event loop, so its last events leave in one packet. */
void http_stream_will_end(struct http_exchange *exchange);
void http_stream_end(struct http_exchange *exchange);

/* How many of this process's requests have not been answered in full. */
size_t http_unanswered(void);
