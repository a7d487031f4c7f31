#include "coordinator/http/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

#define PREFLIGHT_SECONDS 600

static struct key_digest digest_of(const char *key)
{
    struct key_digest digest;
    CHECK(SHA256((const unsigned char *)key, strlen(key), digest.bytes));
    return digest;
}

bool access_init(struct access *access, const struct http_options *options, struct error *error)
{
    for (int32_t i = 0; i < options->keys.count; i++)
        ARRAY_PUSH(&access->keys, digest_of(options->keys.items[i]));
    if (!page_rules_init(&access->pages, options, error))
        return false;
    const char *root = access->root_path = options->root_path ? options->root_path : "";
    access->root_length = strlen(root);
    while (access->root_length > 0 && root[access->root_length - 1] == '/')
        access->root_length--;
    return !*root || *root == '/' || FAIL(error, "--root-path is \"%s\"; it must start with /", root);
}

void access_free(struct access *access)
{
    page_rules_free(&access->pages);
    free(access->keys.items);
}

const char *access_path(const struct access *access, const struct http_request *request)
{
    const char *path = request->path ? request->path : "";
    if (strncmp(path, access->root_path, access->root_length) != 0)
        return path;
    const char *rest = path + access->root_length;
    return *rest == '/' ? rest : *rest ? path : "/";
}

bool access_check_key(const struct access *access, const struct http_request *request,
                      struct http_fault *fault)
{
    static const char scheme[] = "Bearer ";
    if (access->keys.count == 0)
        return true;
    const char *given = http_request_header(request, "Authorization");
    if (!given || strncasecmp(given, scheme, strlen(scheme)) != 0)
        return HTTP_REFUSE(fault, HTTP_UNAUTHORIZED,
                           "this server needs an API key; send the header Authorization: Bearer KEY");
    given += strlen(scheme);
    /* Digests are compared because they have one length, whatever that of the keys. */
    struct key_digest digest = digest_of(given + strspn(given, " "));
    bool found = false;
    for (size_t i = 0; i < access->keys.count; i++)
        found |= CRYPTO_memcmp(&digest, &access->keys.items[i], sizeof digest) == 0;
    return found || HTTP_REFUSE(fault, HTTP_UNAUTHORIZED, "the API key is wrong");
}

bool access_is_preflight(const struct http_request *request)
{
    return request->method == EVHTTP_REQ_OPTIONS && http_request_header(request, "Origin") &&
           http_request_header(request, "Access-Control-Request-Method");
}

bool access_allow_origin(const struct access *access, struct http_exchange *exchange)
{
    if (access->pages.origins.count == 0)
        return false;
    http_add_header(exchange, "Vary", "Origin");
    const char *origin = http_header(exchange, "Origin");
    const char *entry = origin ? page_rules_find_origin(&access->pages, origin) : NULL;
    if (entry) {
        http_add_header(exchange, "Access-Control-Allow-Origin", "%s", *entry == '*' ? "*" : origin);
        http_add_header(exchange, "Access-Control-Expose-Headers", "*");
    }
    return entry;
}

void access_answer_preflight(struct http_exchange *exchange)
{
    /* The requested headers are echoed, because a * would not cover Authorization. */
    const char *headers = http_header(exchange, "Access-Control-Request-Headers");
    if (headers)
        http_add_header(exchange, "Access-Control-Allow-Headers", "%s", headers);
    http_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST");
    http_add_header(exchange, "Access-Control-Max-Age", "%d", PREFLIGHT_SECONDS);
    http_reply(exchange, HTTP_NOCONTENT, &(struct buffer){0});
}
