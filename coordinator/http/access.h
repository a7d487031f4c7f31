/* Access control: API keys, the origins of web pages, and --root-path. */
#pragma once

#include "base/memory.h"
#include "coordinator/http/exchange.h"
#include "coordinator/http/page_rules.h"

struct key_digest {
    unsigned char bytes[32];
};

struct access {
    ARRAY(struct key_digest) keys; /* with no keys, every request is allowed */
    bool has_admin_key;
    struct key_digest admin_key;
    struct page_rules pages;
    const char *root_path; /* only its first `root_length` bytes are used */
    size_t root_length;
};

/* `access` must be all zeros, and must be freed even after a failure. It points into `options`. */
bool access_init(struct access *access, const struct http_options *options, struct error *error);
void access_free(struct access *access);

/* The request's path, without the root path if it starts with that. */
const char *access_path(const struct access *access, const struct http_request *request);
/* See http_key_number; 0 if the request has no right key. These two compare in constant time, so the time
 * taken reveals nothing of a key. */
size_t access_key_number(const struct access *access, const struct http_request *request);
bool access_check_key(const struct access *access, const struct http_request *request,
                      struct http_fault *fault);
/* The same for a route that controls the server. */
bool access_check_admin_key(const struct access *access, const struct http_request *request,
                            struct http_fault *fault);

/* Whether the request is a CORS preflight, which a browser sends without the key. */
bool access_is_preflight(const struct http_request *request);
/* Adds the CORS headers that let the request's origin read the reply, if that origin is allowed. */
bool access_allow_origin(const struct access *access, struct http_exchange *exchange);
void access_answer_preflight(struct http_exchange *exchange);
