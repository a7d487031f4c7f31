#include "coordinator/http/record.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"
#include "coordinator/http/request.h"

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

void http_record_begin(struct http_record *record, const struct http_request *request, const char *peer,
                       const struct http_route *route)
{
    *record = (struct http_record){
        .method = http_method_name(request->method), .route = route, .arrived_at = clock_seconds()};
    copy_as_word(record->path, sizeof record->path, request->path && *request->path ? request->path : "-");
    snprintf(record->peer, sizeof record->peer, "%s", peer);
    record->trace_parent = http_request_header(request, "traceparent");
    record->trace_state = http_request_header(request, "tracestate");
    choose_id(record, http_request_header(request, "X-Request-Id"));
}

void http_record_end(struct http_record *record, struct http_observer observer)
{
    if (observer.on_end)
        observer.on_end(observer.context, record);
    buffer_free(&record->note);
}
