/* Parses one HTTP/1.x request from bytes that arrive in pieces, in linear time and with no I/O. It refuses
 * anything that a proxy in front might frame differently. */
#pragma once

#include <event2/http.h>

#include "base/buffer.h"
#include "coordinator/http/options.h"

/* The statuses that libevent has no name for. */
enum {
    HTTP_UNAUTHORIZED = 401,
    HTTP_NOT_ALLOWED = 403,
    HTTP_REQUEST_TIMEOUT = 408,
    HTTP_CONFLICT = 409,
    HTTP_TOO_MANY_REQUESTS = 429,
    HTTP_HEADERS_TOO_LARGE = 431,
    HTTP_WRONG_VERSION = 505,
};

enum http_part {
    HTTP_REQUEST_LINE,
    HTTP_HEADERS,
    HTTP_BODY,
    HTTP_CHUNK_SIZE,
    HTTP_CHUNK_END,
    HTTP_TRAILERS,
    HTTP_END,
};

/* All zeros is a request of which nothing has arrived. */
struct http_request {
    enum http_part part; /* the part that is expected next */
    struct buffer line;
    size_t line_bytes; /* of the head and the trailers so far */

    char *path;                  /* NULL until the request line has arrived */
    const char *query;           /* points into the allocation of `path`, or NULL */
    enum evhttp_cmd_type method; /* 0 for a rare one */
    bool takes_chunks;           /* the client speaks HTTP/1.1, so a reply may be chunked */
    struct buffer headers;       /* name, NUL, value, NUL, and so on */

    bool keep_alive;
    bool awaits_permission; /* Expect: 100-continue */
    bool chunked;
    size_t missing; /* bytes still to come of the body, or of its current chunk */
    struct buffer body;
};

struct http_fault {
    int status;
    struct error error;
};

/* Like FAIL. */
#define HTTP_REFUSE(fault, code, ...) ((fault)->status = (code), FAIL(&(fault)->error, __VA_ARGS__))

enum http_progress {
    HTTP_NEEDS_MORE,
    HTTP_HEAD_COMPLETE, /* returned once; feed the parser again, even with no bytes */
    HTTP_COMPLETE,
    HTTP_FAULT, /* nothing may be fed after this */
};

/* Consumes bytes from `*at` on, and advances `*at`. It consumes none of the next request's bytes. */
enum http_progress http_request_feed(struct http_request *request, const struct http_limits *limits,
                                     const char **at, const char *end, struct http_fault *fault);
/* The first value of the header, whose name may be in any case, or NULL. It has no control characters but
 * tabs. */
const char *http_request_header(const struct http_request *request, const char *name);
/* Leaves the request all zeros. */
void http_request_free(struct http_request *request);

const char *http_method_name(enum evhttp_cmd_type method);
