/* What the log and the metrics record of an exchange. It holds no query, and no header but the request id and
 * the trace context, so it cannot contain an API key. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

struct http_request;
struct http_route;

enum {
    HTTP_MAX_ID_BYTES = 128
};

struct http_record {
    /* The client's X-Request-Id, or a random one. It needs no escaping in a header, a log line or JSON. */
    char id[HTTP_MAX_ID_BYTES + 1];
    char peer[64];
    char path[200];                 /* truncated to fit */
    const char *method;             /* one of a few static strings */
    const struct http_route *route; /* may be NULL */
    const char *trace_parent;       /* the two headers as they came, or NULL */
    const char *trace_state;
    double arrived_at;
    int status;          /* 0 if none has been sent */
    bool abandoned;      /* the client left before the end */
    struct buffer note;  /* the handler's fields for the log line */
    const void *subject; /* the handler's data for the observer; NULL at first */
};

/* Is told of each exchange once, when it ends: answered, refused or abandoned. */
struct http_observer {
    void (*on_end)(void *context, const struct http_record *record); /* may be NULL */
    void *context;
};

void http_record_begin(struct http_record *record, const struct http_request *request, const char *peer,
                       const struct http_route *route);
/* Calls the observer, and frees the note. */
void http_record_end(struct http_record *record, struct http_observer observer);
