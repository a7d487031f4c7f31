/* The input is what a client sends. The first request in it reads the same whole and byte by byte. */
#include "coordinator/http/page_rules.h"
#include "tests/fuzz/fuzz.h"

struct reading {
    struct http_request request;
    struct http_fault fault;
    enum http_progress progress;
    const char *at;
};

static struct reading read_request(const char *data, size_t size, size_t piece)
{
    static const struct http_limits limits = {.header_bytes = 400, .body_bytes = 300};
    struct reading reading = {.at = data};
    do {
        const char *end = reading.at + MIN(piece, (size_t)(data + size - reading.at));
        reading.progress = http_request_feed(&reading.request, &limits, &reading.at, end, &reading.fault);
        CHECK(reading.progress != HTTP_NEEDS_MORE || reading.at == end);
        CHECK(reading.request.body.length <= (size_t)limits.body_bytes);
    } while (reading.progress == HTTP_HEAD_COMPLETE ||
             (reading.progress == HTTP_NEEDS_MORE && reading.at < data + size));
    return reading;
}

/* Only a request that names a host or an origin can be refused for it. */
static void check_page_rules(const struct http_request *request)
{
    struct http_options options = {.hosts = {(const char *[]){"*.example.com"}, 1}};
    struct page_rules rules = {0};
    struct http_fault fault;
    CHECK(page_rules_init(&rules, &options, &fault.error));
    CHECK(page_rules_check(&rules, request, &fault) || http_request_header(request, "Host") ||
          http_request_header(request, "Origin"));
    page_rules_free(&rules);
}

void fuzz_one(const char *data, size_t size)
{
    struct reading whole = read_request(data, size, size);
    struct reading pieces = read_request(data, size, 1);
    CHECK(whole.progress == pieces.progress && whole.fault.status == pieces.fault.status);
    if (whole.progress == HTTP_COMPLETE) {
        CHECK(whole.at == pieces.at && strcmp(whole.request.path, pieces.request.path) == 0);
        CHECK(fuzz_equal(&whole.request.headers, &pieces.request.headers));
        CHECK(fuzz_equal(&whole.request.body, &pieces.request.body));
        CHECK(!strpbrk(whole.request.path, "\r\n "));
        CHECK(!memchr(buffer_text(&whole.request.headers), '\r', whole.request.headers.length));
        CHECK(!http_request_header(&whole.request, "Content-Length") ||
              !http_request_header(&whole.request, "Transfer-Encoding"));
        check_page_rules(&whole.request);
    }
    http_request_free(&whole.request);
    http_request_free(&pieces.request);
}
