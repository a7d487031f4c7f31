#include "coordinator/http/request.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

#define NAME_BYTES "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789!#$%&'*+-.^_`|~"
#define BLANKS " \t"
#define NOT_HTTP "this is not an HTTP request, whose first line is METHOD /PATH HTTP/1.1"

static const struct {
    const char *name;
    enum evhttp_cmd_type method;
} methods[] = {
    {"GET", EVHTTP_REQ_GET},     {"POST", EVHTTP_REQ_POST},     {"HEAD", EVHTTP_REQ_HEAD},
    {"PUT", EVHTTP_REQ_PUT},     {"DELETE", EVHTTP_REQ_DELETE}, {"OPTIONS", EVHTTP_REQ_OPTIONS},
    {"PATCH", EVHTTP_REQ_PATCH},
};

const char *http_method_name(enum evhttp_cmd_type method)
{
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (methods[i].method == method)
            return methods[i].name;
    return "OTHER";
}

/* The next value of that name after `previous`, or the first if that is NULL. */
static const char *next_header(const struct http_request *request, const char *name, const char *previous)
{
    const char *start = buffer_text(&request->headers);
    for (const char *at = previous ? previous + strlen(previous) + 1 : start;
         at < start + request->headers.length;) {
        const char *value = at + strlen(at) + 1;
        if (strcasecmp(at, name) == 0)
            return value;
        at = value + strlen(value) + 1;
    }
    return NULL;
}

const char *http_request_header(const struct http_request *request, const char *name)
{
    return next_header(request, name, NULL);
}

static void set_target(struct http_request *request, const char *target)
{
    /* A client that takes this server for a proxy sends a whole URL. */
    const char *host = *target == '/' ? NULL : strstr(target, "://");
    if (host)
        target = host + strlen("://") + strcspn(host + strlen("://"), "/?");
    request->path = memory_duplicate_string(target);
    char *mark = strchr(request->path, '?');
    if (mark) {
        *mark = '\0';
        request->query = mark + 1;
    }
}

static bool read_request_line(struct http_request *request, char *line, struct http_fault *fault)
{
    if (!*line)
        return true;
    char *target = line + strspn(line, NAME_BYTES);
    char *version = *target == ' ' ? strchr(target + 1, ' ') : NULL;
    if (!version || version == target + 1 || strncmp(version, " HTTP/", strlen(" HTTP/")) != 0)
        return HTTP_REFUSE(fault, HTTP_BADREQUEST, NOT_HTTP);
    *target++ = *version++ = '\0';
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcmp(line, methods[i].name) == 0)
            request->method = methods[i].method;
    set_target(request, target);
    request->takes_chunks = strcmp(version, "HTTP/1.1") == 0;
    request->part = HTTP_HEADERS;
    return request->takes_chunks || strcmp(version, "HTTP/1.0") == 0 ||
           HTTP_REFUSE(fault, HTTP_WRONG_VERSION, "this server speaks only HTTP/1.1 and HTTP/1.0");
}

/* The line may hold a key, so the error does not quote it. */
static bool read_header(struct http_request *request, const char *line, struct http_fault *fault)
{
    size_t name_length = strspn(line, NAME_BYTES);
    if (name_length == 0 || line[name_length] != ':')
        return HTTP_REFUSE(fault, HTTP_BADREQUEST, "a header must be NAME: VALUE, on one line");
    const char *value = line + name_length + 1;
    value += strspn(value, BLANKS);
    size_t length = strlen(value);
    while (length > 0 && strchr(BLANKS, value[length - 1]))
        length--;
    buffer_append(&request->headers, line, name_length);
    buffer_append_byte(&request->headers, '\0');
    buffer_append(&request->headers, value, length);
    buffer_append_byte(&request->headers, '\0');
    return true;
}

/* `digits` start with an unsigned number. One that overflows is read as the largest value. */
static bool expect_bytes(struct http_request *request, const char *digits, int base,
                         const struct http_limits *limits, struct http_fault *fault)
{
    unsigned long long count = strtoull(digits, NULL, base);
    if (count > (size_t)limits->body_bytes - request->body.length)
        return HTTP_REFUSE(fault, HTTP_ENTITYTOOLARGE,
                           "the body is larger than %s; send less, or raise --max-body-bytes",
                           size_text((uint64_t)limits->body_bytes).text);
    request->missing = (size_t)count;
    request->part = count ? HTTP_BODY : request->chunked ? HTTP_TRAILERS : HTTP_END;
    return true;
}

static bool end_head(struct http_request *request, const struct http_limits *limits, struct http_fault *fault)
{
    const char *connection = http_request_header(request, "Connection");
    const char *expectation = http_request_header(request, "Expect");
    const char *length = http_request_header(request, "Content-Length");
    const char *coding = http_request_header(request, "Transfer-Encoding");
    request->keep_alive = request->takes_chunks ? !(connection && strcasestr(connection, "close"))
                                                : connection && strcasestr(connection, "keep-alive");
    request->awaits_permission =
        request->takes_chunks && expectation && strcasecmp(expectation, "100-continue") == 0;
    if (length && (coding || !*length || length[strspn(length, "0123456789")] ||
                   next_header(request, "Content-Length", length)))
        return HTTP_REFUSE(fault, HTTP_BADREQUEST,
                           "Content-Length must be one number, and cannot go with Transfer-Encoding");
    if (!coding)
        return expect_bytes(request, length ? length : "0", 10, limits, fault);
    if (!request->takes_chunks || strcasecmp(coding, "chunked") != 0 ||
        next_header(request, "Transfer-Encoding", coding))
        return HTTP_REFUSE(fault, HTTP_NOTIMPLEMENTED, "the only Transfer-Encoding is chunked, in HTTP/1.1");
    request->chunked = true;
    request->part = HTTP_CHUNK_SIZE;
    return true;
}

static bool read_chunk_size(struct http_request *request, const char *line, const struct http_limits *limits,
                            struct http_fault *fault)
{
    const char *rest = line + strspn(line, "0123456789abcdefABCDEF");
    char next = rest[strspn(rest, BLANKS)];
    if (rest == line || (next && next != ';'))
        return HTTP_REFUSE(fault, HTTP_BADREQUEST, "a chunk must start with its size in hexadecimal");
    return expect_bytes(request, line, 16, limits, fault);
}

/* The line is complete, up to its line feed. */
static bool read_line(struct http_request *request, const struct http_limits *limits,
                      struct http_fault *fault)
{
    char *line = request->line.data;
    if (request->line.length < 2 || line[request->line.length - 2] != '\r')
        return HTTP_REFUSE(fault, HTTP_BADREQUEST, "the lines of a request must end in CR LF");
    size_t length = request->line.length - 2;
    line[length] = '\0';
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)line[i] < ' ' ? line[i] != '\t' : line[i] == 0x7F)
            return HTTP_REFUSE(fault, HTTP_BADREQUEST, "a line of the request has a control character");

    switch (request->part) {
    case HTTP_REQUEST_LINE:
        return read_request_line(request, line, fault);
    case HTTP_HEADERS:
        return length ? read_header(request, line, fault) : end_head(request, limits, fault);
    case HTTP_CHUNK_SIZE:
        return read_chunk_size(request, line, limits, fault);
    case HTTP_CHUNK_END:
        request->part = HTTP_CHUNK_SIZE;
        return length == 0 || HTTP_REFUSE(fault, HTTP_BADREQUEST, "a chunk is longer than its size says");
    default:
        request->part = length ? HTTP_TRAILERS : HTTP_END;
        return true;
    }
}

static bool take_line(struct http_request *request, const struct http_limits *limits, const char **at,
                      const char *end, struct http_fault *fault)
{
    /* A TLS handshake has no line break to wait for. */
    if (request->part == HTTP_REQUEST_LINE && request->line.length == 0 &&
        (!**at || !strchr(NAME_BYTES "\r\n", **at)))
        return HTTP_REFUSE(fault, HTTP_BADREQUEST, NOT_HTTP);
    const char *feed = memchr(*at, '\n', (size_t)(end - *at));
    size_t length = (size_t)((feed ? feed + 1 : end) - *at);
    if (request->part != HTTP_CHUNK_SIZE && request->part != HTTP_CHUNK_END)
        request->line_bytes += length;
    if (MAX(request->line_bytes, request->line.length + length) > (size_t)limits->header_bytes)
        return HTTP_REFUSE(
            fault, HTTP_HEADERS_TOO_LARGE,
            "the URL and the headers are larger than %s; send less, or raise --max-header-bytes",
            size_text((uint64_t)limits->header_bytes).text);
    buffer_append(&request->line, *at, length);
    *at += length;
    if (!feed)
        return true;
    bool ok = read_line(request, limits, fault);
    buffer_truncate(&request->line, 0);
    return ok;
}

static void take_body(struct http_request *request, const char **at, const char *end)
{
    size_t length = MIN(request->missing, (size_t)(end - *at));
    buffer_append(&request->body, *at, length);
    *at += length;
    request->missing -= length;
    if (request->missing == 0)
        request->part = request->chunked ? HTTP_CHUNK_END : HTTP_END;
}

enum http_progress http_request_feed(struct http_request *request, const struct http_limits *limits,
                                     const char **at, const char *end, struct http_fault *fault)
{
    while (request->part != HTTP_END && *at < end) {
        enum http_part part = request->part;
        if (part == HTTP_BODY)
            take_body(request, at, end);
        else if (!take_line(request, limits, at, end, fault))
            return HTTP_FAULT;
        if (part == HTTP_HEADERS && request->part != HTTP_HEADERS)
            return HTTP_HEAD_COMPLETE;
    }
    return request->part == HTTP_END ? HTTP_COMPLETE : HTTP_NEEDS_MORE;
}

void http_request_free(struct http_request *request)
{
    buffer_free(&request->line);
    buffer_free(&request->headers);
    buffer_free(&request->body);
    free(request->path);
    *request = (struct http_request){0};
}
