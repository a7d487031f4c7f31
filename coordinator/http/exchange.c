#include "coordinator/http/exchange.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/memory.h"

#define RECHECK_MICROSECONDS 100000

struct http_exchange {
    struct evhttp_request *request; /* NULL once the client has left */
    const struct http_route *route;
    char *argument;
    struct event *watch;
    bool streaming;
    bool chunked;
    struct buffer event;
    void (*on_left)(void *context);
    void *context;
    struct http_record record;
    struct http_observer observer;
};

static size_t unanswered;

size_t http_unanswered(void)
{
    return unanswered;
}

static struct evhttp_connection *connection_of(const struct http_exchange *exchange)
{
    return evhttp_request_get_connection(exchange->request);
}

static int socket_of(const struct http_exchange *exchange)
{
    return bufferevent_getfd(evhttp_connection_get_bufferevent(connection_of(exchange)));
}

static void stop_watching(struct http_exchange *exchange)
{
    if (exchange->watch)
        event_free(exchange->watch);
    exchange->watch = NULL;
}

static void on_connection_closed(struct evhttp_connection *connection, void *argument)
{
    (void)connection;
    struct http_exchange *exchange = argument;
    /* After an I/O error libevent leaves the request to us. Otherwise it goes with its connection. */
    if (!connection_of(exchange))
        evhttp_request_free(exchange->request);
    exchange->request = NULL;
    unanswered--;
    stop_watching(exchange);
    if (exchange->on_left)
        exchange->on_left(exchange->context);
}

/* libevent does not read a socket whose answer has not started, so it would never notice the client leaving.
 */
static void check_client(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    struct http_exchange *exchange = argument;
    if (poll(&(struct pollfd){.fd = socket_of(exchange), .events = POLLRDHUP}, 1, 0) > 0) {
        evhttp_connection_free(connection_of(exchange));
        return;
    }
    /* The client has sent its next request early, and the socket will stay readable. */
    evtimer_assign(exchange->watch, event_get_base(exchange->watch), check_client, exchange);
    evtimer_add(exchange->watch, &(struct timeval){.tv_usec = RECHECK_MICROSECONDS});
}

struct http_exchange *http_exchange_open(struct evhttp_request *request, const struct http_route *route,
                                         char *argument, struct http_observer observer)
{
    struct http_exchange *exchange = memory_new(1, sizeof *exchange);
    *exchange = (struct http_exchange){.request = request, .route = route, .argument = argument, .observer = observer};
    http_record_begin(&exchange->record, request, route);
    evhttp_connection_set_closecb(connection_of(exchange), on_connection_closed, exchange);
    unanswered++;
    return exchange;
}

struct http_record *http_record_of(struct http_exchange *exchange)
{
    return &exchange->record;
}

const struct http_route *http_route_of(const struct http_exchange *exchange)
{
    return exchange->route;
}

const char *http_path_argument(const struct http_exchange *exchange)
{
    return exchange->argument;
}

const char *http_query(const struct http_exchange *exchange)
{
    return evhttp_uri_get_query(evhttp_request_get_evhttp_uri(exchange->request));
}

const char *http_header(const struct http_exchange *exchange, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->request), name);
}

void http_take_body(struct http_exchange *exchange, struct buffer *body)
{
    struct evbuffer *input = evhttp_request_get_input_buffer(exchange->request);
    size_t length = evbuffer_get_length(input);
    evbuffer_remove(input, buffer_extend(body, length), length);
}

bool http_client_left(const struct http_exchange *exchange)
{
    return !exchange->request;
}

void http_on_client_left(struct http_exchange *exchange, void (*callback)(void *context), void *context)
{
    CHECK(exchange->request && !exchange->on_left);
    exchange->on_left = callback;
    exchange->context = context;
    exchange->watch = event_new(evhttp_connection_get_base(connection_of(exchange)), socket_of(exchange),
                                EV_READ, check_client, exchange);
    CHECK(exchange->watch && event_add(exchange->watch, NULL) == 0);
}

static void on_answer_lost(struct evhttp_connection *connection, void *unused)
{
    (void)connection, (void)unused;
    unanswered--;
}

static void on_answer_sent(struct evhttp_request *request, void *unused)
{
    (void)unused;
    evhttp_connection_set_closecb(evhttp_request_get_connection(request), NULL, NULL);
    unanswered--;
}

/* Frees the exchange, and returns its request if the client is still there. */
static struct evhttp_request *dispose(struct http_exchange *exchange)
{
    struct evhttp_request *request = exchange->request;
    if (request) {
        evhttp_connection_set_closecb(connection_of(exchange), on_answer_lost, NULL);
        evhttp_request_set_on_complete_cb(request, on_answer_sent, NULL);
    }
    stop_watching(exchange);
    exchange->record.abandoned = !request;
    http_record_end(&exchange->record, exchange->observer);
    buffer_free(&exchange->event);
    free(exchange->argument);
    free(exchange);
    return request;
}

void http_add_header(struct http_exchange *exchange, const char *name, const char *format, ...)
{
    char value[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    if (exchange->request)
        evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

void http_reply(struct http_exchange *exchange, int status, const struct buffer *body)
{
    CHECK(!exchange->streaming);
    exchange->record.status = exchange->request ? status : 0;
    struct evhttp_request *request = dispose(exchange);
    if (!request)
        return;
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (!evhttp_find_header(headers, "Content-Type"))
        evhttp_add_header(headers, "Content-Type", "application/json");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), buffer_text(body), body->length);
    evhttp_send_reply(request, status, NULL, NULL);
}

static void start_stream(struct http_exchange *exchange)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(exchange->request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream; charset=utf-8");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    /* An HTTP/1.0 stream ends with its connection; kept alive, libevent would declare it empty. */
    struct evkeyvalq *asked = evhttp_request_get_input_headers(exchange->request);
    const char *connection = evhttp_find_header(asked, "Connection");
    if (connection && evutil_ascii_strcasecmp(connection, "keep-alive") == 0)
        evhttp_remove_header(asked, "Connection");
    evhttp_send_reply_start(exchange->request, HTTP_OK, NULL);
    exchange->record.status = HTTP_OK;
    exchange->streaming = true;
    exchange->chunked = evhttp_find_header(headers, "Transfer-Encoding");
}

/* libevent would first ask whether the socket can take the bytes, at three more system calls for each token.
 * So it gets only what cannot leave at once, and it is the one to find and report an error. */
static void write_to_client(const struct http_exchange *exchange, const struct buffer *bytes)
{
    struct bufferevent *queue = evhttp_connection_get_bufferevent(connection_of(exchange));
    size_t sent = 0;
    if (evbuffer_get_length(bufferevent_get_output(queue)) == 0) {
        ssize_t count = send(socket_of(exchange), bytes->data, bytes->length, MSG_DONTWAIT | MSG_NOSIGNAL);
        sent = count > 0 ? (size_t)count : 0;
    }
    if (sent < bytes->length)
        CHECK(bufferevent_write(queue, bytes->data + sent, bytes->length - sent) == 0);
}

void http_stream_event(struct http_exchange *exchange, const char *data, size_t length)
{
    if (!exchange->request)
        return;
    if (!exchange->streaming)
        start_stream(exchange);
    struct buffer *event = &exchange->event;
    buffer_truncate(event, 0);
    if (exchange->chunked)
        buffer_printf(event, "%zx\r\n", strlen("data: \n\n") + length);
    buffer_append_string(event, "data: ");
    buffer_append(event, data, length);
    buffer_append_string(event, exchange->chunked ? "\n\n\r\n" : "\n\n");
    write_to_client(exchange, event);
}

bool http_stream_started(const struct http_exchange *exchange)
{
    return exchange->streaming;
}

void http_stream_end(struct http_exchange *exchange)
{
    CHECK(exchange->streaming || !exchange->request);
    struct evhttp_request *request = dispose(exchange);
    if (request)
        evhttp_send_reply_end(request);
}
