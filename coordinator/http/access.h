/* Who may ask, and under which name: keys, browsers' origins and the root path. */
#pragma once

#include "base/memory.h"
#include "coordinator/http/exchange.h"
#include "coordinator/http/page_rules.h"

struct key_digest {
    unsigned char bytes[32];
};

struct access {
    ARRAY(struct key_digest) keys; /* none lets everyone in */
    struct page_rules pages;
    const char *root_path; /* the first `root_length` bytes count */
    size_t root_length;
};

/* `access` starts as zeros, and is to be freed even after a failure. It points into `options`. */
bool access_init(struct access *access, const struct http_options *options, struct error *error);
void access_free(struct access *access);

/* The request's path, less the root path if it starts with that. */
const char *access_path(const struct access *access, const struct http_request *request);
/* The time taken does not depend on how much of a key is right. */
bool access_check_key(const struct access *access, const struct http_request *request,
                      struct http_fault *fault);

/* Whether a browser is asking what its page may send. It does so without the key. */
bool access_is_preflight(const struct http_request *request);
/* Adds the headers that let the request's origin, if it is allowed, read the reply. */
bool access_allow_origin(const struct access *access, struct http_exchange *exchange);
void access_answer_preflight(struct http_exchange *exchange);
