/* One request and its answer. The handler owns the exchange until it calls `http_reply` or `http_stream_end`,
 * which it must do exactly once, even if the client has left: then the calls send nothing. Loop thread only.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/buffer.h"

struct evhttp_request;
struct http_exchange;

struct http_exchange *http_exchange_open(struct evhttp_request *request);

/* Moves the request's body into `body`. Call before returning to the loop. */
void http_take_body(struct http_exchange *exchange, struct buffer *body);

bool http_client_left(const struct http_exchange *exchange);
/* `callback` runs from the loop, never from inside a call below, and may end the exchange. */
void http_on_client_left(struct http_exchange *exchange, void (*callback)(void *context), void *context);

/* A JSON reply. */
void http_reply(struct http_exchange *exchange, int status, const struct buffer *body);

/* Server-sent events. The first one sends status 200 and the headers. `data` has no line break. */
void http_stream_event(struct http_exchange *exchange, const char *data, size_t length);
bool http_stream_started(const struct http_exchange *exchange);
void http_stream_end(struct http_exchange *exchange);
