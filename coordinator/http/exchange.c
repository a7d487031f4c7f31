#include "coordinator/http/exchange.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "coordinator/http/connection.h"

struct http_exchange {
    struct connection *connection;
    struct http_request *request;
    bool streaming;
    bool chunked; /* the stream's framing */
    bool ending;
    bool has_content_type;
    struct buffer out;
    struct buffer headers; /* whole lines */
    char *argument;
    size_t key_number;
    struct http_record record;
    struct http_observer observer;
};

static const struct {
    int status;
    const char *phrase;
} phrases[] = {
    {200, "OK"},
    {204, "No Content"},
    {400, "Bad Request"},
    {401, "Unauthorized"},
    {403, "Forbidden"},
    {404, "Not Found"},
    {405, "Method Not Allowed"},
    {408, "Request Timeout"},
    {409, "Conflict"},
    {413, "Content Too Large"},
    {422, "Unprocessable Content"},
    {424, "Failed Dependency"},
    {429, "Too Many Requests"},
    {431, "Request Header Fields Too Large"},
    {500, "Internal Server Error"},
    {501, "Not Implemented"},
    {503, "Service Unavailable"},
    {505, "HTTP Version Not Supported"},
};

size_t http_unanswered(void)
{
    return connections_unanswered();
}

struct http_exchange *http_exchange_open(struct connection *connection, const struct http_route *route,
                                         char *argument, struct http_observer observer)
{
    struct http_exchange *exchange = memory_new(1, sizeof *exchange);
    *exchange = (struct http_exchange){.connection = connection,
                                       .request = connection_request(connection),
                                       .argument = argument,
                                       .observer = observer};
    connection_begin_answer(connection);
    http_record_begin(&exchange->record, exchange->request, connection_peer(connection), route);
    http_add_header(exchange, "X-Request-Id", "%s", exchange->record.id);
    return exchange;
}

struct http_record *http_record_of(struct http_exchange *exchange)
{
    return &exchange->record;
}

const struct http_route *http_route_of(const struct http_exchange *exchange)
{
    return exchange->record.route;
}

const char *http_path_argument(const struct http_exchange *exchange)
{
    return exchange->argument;
}

size_t http_key_number(const struct http_exchange *exchange)
{
    return exchange->key_number;
}

void http_set_key_number(struct http_exchange *exchange, size_t number)
{
    exchange->key_number = number;
}

const char *http_query(const struct http_exchange *exchange)
{
    return exchange->request->query;
}

const char *http_header(const struct http_exchange *exchange, const char *name)
{
    return http_request_header(exchange->request, name);
}

void http_take_body(struct http_exchange *exchange, struct buffer *body)
{
    *body = exchange->request->body;
    exchange->request->body = (struct buffer){0};
}

bool http_client_left(const struct http_exchange *exchange)
{
    return connection_is_lost(exchange->connection);
}

void http_on_client_left(struct http_exchange *exchange, void (*callback)(void *context), void *context)
{
    connection_watch(exchange->connection, callback, context);
}

bool http_hold(struct http_exchange *exchange, size_t bytes, struct error *error)
{
    return budget_reserve(connection_account(exchange->connection), bytes, error);
}

void http_hold_more(struct http_exchange *exchange, size_t bytes)
{
    budget_grow(connection_account(exchange->connection), bytes);
}

void http_on_no_memory(struct http_exchange *exchange,
                       void (*callback)(void *context, const struct error *reason), void *context)
{
    struct budget_account *account = connection_account(exchange->connection);
    account->on_no_memory = callback;
    account->context = context;
}

size_t http_budget_left(const struct http_exchange *exchange)
{
    const struct budget *budget = connection_account(exchange->connection)->budget;
    return (size_t)MAX(budget->limit - budget->used, 0);
}

static void dispose(struct http_exchange *exchange)
{
    exchange->record.abandoned = http_client_left(exchange);
    http_record_end(&exchange->record, exchange->observer);
    connection_end_answer(exchange->connection);
    buffer_free(&exchange->headers);
    buffer_free(&exchange->out);
    free(exchange->argument);
    free(exchange);
}

void http_add_header(struct http_exchange *exchange, const char *name, const char *format, ...)
{
    char value[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    buffer_printf(&exchange->headers, "%s: %.*s\r\n", name, (int)strcspn(value, "\r\n"), value);
    exchange->has_content_type |= strcasecmp(name, "Content-Type") == 0;
}

/* Writes the status line and headers into `exchange->out`. */
static void write_head(struct http_exchange *exchange, int status, bool closes)
{
    const char *phrase = "";
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        phrase = phrases[i].status == status ? phrases[i].phrase : phrase;
    char date[40];
    evutil_date_rfc1123(date, sizeof date, NULL);
    const char *connection = !connection_keep_alive(exchange->connection, closes) ? "Connection: close\r\n"
                             : exchange->request->takes_chunks                    ? ""
                                                               : "Connection: keep-alive\r\n";
    buffer_printf(&exchange->out, "HTTP/1.1 %d %s\r\nDate: %s\r\n%s%s\r\n", status, phrase, date, connection,
                  buffer_text(&exchange->headers));
    exchange->record.status = http_client_left(exchange) ? 0 : status;
}

static void send_out(struct http_exchange *exchange)
{
    connection_send(exchange->connection, exchange->out.data, exchange->out.length);
    buffer_truncate(&exchange->out, 0);
}

/* Returns whether the body is to follow. */
static bool start_reply(struct http_exchange *exchange, int status, size_t length)
{
    CHECK(!exchange->streaming);
    if (status != HTTP_NOCONTENT) {
        if (!exchange->has_content_type)
            http_add_header(exchange, "Content-Type", "application/json");
        http_add_header(exchange, "Content-Length", "%zu", length);
    }
    write_head(exchange, status, false);
    return exchange->request->method != EVHTTP_REQ_HEAD;
}

void http_reply(struct http_exchange *exchange, int status, const struct buffer *body)
{
    if (start_reply(exchange, status, body->length))
        buffer_append(&exchange->out, buffer_text(body), body->length);
    connection_send_and_free(exchange->connection, &exchange->out);
    dispose(exchange);
}

void http_reply_and_free(struct http_exchange *exchange, int status, struct buffer *body)
{
    if (body->length <= HTTP_SMALL_BYTES || exchange->request->method == EVHTTP_REQ_HEAD) {
        http_reply(exchange, status, body);
        buffer_free(body);
        return;
    }
    start_reply(exchange, status, body->length);
    send_out(exchange);
    connection_send_and_free(exchange->connection, body);
    dispose(exchange);
}

/* An HTTP/1.0 stream has no chunks, and ends with its connection. */
static void start_stream(struct http_exchange *exchange)
{
    http_add_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    http_add_header(exchange, "Cache-Control", "no-cache");
    exchange->chunked = exchange->request->takes_chunks;
    if (exchange->chunked)
        http_add_header(exchange, "Transfer-Encoding", "chunked");
    write_head(exchange, HTTP_OK, !exchange->chunked);
    exchange->streaming = true;
}

void http_stream_event(struct http_exchange *exchange, const char *data, size_t length)
{
    http_stream_named_event(exchange, "", 0, data, length);
}

void http_stream_named_event(struct http_exchange *exchange, const char *name, size_t name_length,
                             const char *data, size_t length)
{
    connection_check_backlog(exchange->connection);
    if (http_client_left(exchange))
        return;
    if (!exchange->streaming)
        start_stream(exchange);
    /* Only a stream's first and last events share their write with other bytes. */
    bool is_alone = exchange->out.length == 0 && !exchange->ending;
    struct buffer *out = is_alone ? connection_scratch(exchange->connection) : &exchange->out;
    if (exchange->chunked) {
        size_t named = name_length > 0 ? strlen("event: \n") + name_length : 0;
        buffer_append_number(out, named + strlen("data: \n\n") + length, 16);
        buffer_append_string(out, "\r\n");
    }
    if (name_length > 0) {
        buffer_append_string(out, "event: ");
        buffer_append(out, name, name_length);
        buffer_append_byte(out, '\n');
    }
    buffer_append_string(out, "data: ");
    buffer_append(out, data, length);
    buffer_append_string(out, exchange->chunked ? "\n\n\r\n" : "\n\n");
    if (exchange->ending)
        return;
    connection_stream(exchange->connection, out->data, out->length);
    buffer_reuse(out);
}

void http_prefetch(const struct http_exchange *exchange)
{
    connection_prefetch(exchange->connection);
}

bool http_stream_started(const struct http_exchange *exchange)
{
    return exchange->streaming;
}

void http_stream_will_end(struct http_exchange *exchange)
{
    exchange->ending = true;
}

void http_stream_end(struct http_exchange *exchange)
{
    CHECK(exchange->streaming || http_client_left(exchange));
    if (exchange->request->takes_chunks)
        buffer_append_string(&exchange->out, "0\r\n\r\n");
    send_out(exchange);
    dispose(exchange);
}
