#include "coordinator/http/record.h"

#include <event2/http.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "common/clock.h"

static const char *method_name(enum evhttp_cmd_type method)
{
    switch (method) {
    case EVHTTP_REQ_GET:
        return "GET";
    case EVHTTP_REQ_POST:
        return "POST";
    case EVHTTP_REQ_HEAD:
        return "HEAD";
    case EVHTTP_REQ_PUT:
        return "PUT";
    case EVHTTP_REQ_DELETE:
        return "DELETE";
    case EVHTTP_REQ_OPTIONS:
        return "OPTIONS";
    case EVHTTP_REQ_PATCH:
        return "PATCH";
    default:
        return "OTHER";
    }
}

/* Copies what fits, with %XX for each space, quote, backslash and byte that is not visible ASCII. */
static void copy_as_word(char *word, size_t size, const char *text)
{
    size_t length = 0;
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        bool plain = byte > ' ' && byte < 0x7F && byte != '"' && byte != '\\';
        if (length + (plain ? 1 : strlen("%XX")) >= size)
            break;
        length += (size_t)snprintf(word + length, size - length, plain ? "%c" : "%%%02X", byte);
    }
    word[length] = '\0';
}

static void choose_id(struct http_record *record, const char *given)
{
    if (given && *given) {
        copy_as_word(record->id, sizeof record->id, given);
        return;
    }
    uint64_t bits[2];
    CHECK(getrandom(bits, sizeof bits, 0) == sizeof bits);
    snprintf(record->id, sizeof record->id, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
}

static void name_peer(struct http_record *record, struct evhttp_connection *connection)
{
    char *address = NULL;
    uint16_t port = 0;
    evhttp_connection_get_peer(connection, &address, &port);
    snprintf(record->peer, sizeof record->peer, address && strchr(address, ':') ? "[%s]:%d" : "%s:%d",
             address ? address : "", port);
}

void http_record_begin(struct http_record *record, struct evhttp_request *request,
                       const struct http_route *route)
{
    *record = (struct http_record){.method = method_name(evhttp_request_get_command(request)),
                                   .route = route,
                                   .arrived_at = clock_seconds()};
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    copy_as_word(record->path, sizeof record->path, path && *path ? path : "-");
    name_peer(record, evhttp_request_get_connection(request));
    choose_id(record, evhttp_find_header(evhttp_request_get_input_headers(request), "X-Request-Id"));
    evhttp_add_header(evhttp_request_get_output_headers(request), "X-Request-Id", record->id);
}

void http_record_end(struct http_record *record, struct http_observer observer)
{
    if (observer.on_end)
        observer.on_end(observer.context, record);
    buffer_free(&record->note);
}
