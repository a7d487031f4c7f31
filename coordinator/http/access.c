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
    access->has_admin_key = options->admin_key;
    if (options->admin_key)
        access->admin_key = digest_of(options->admin_key);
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

static const char *bearer_of(const struct http_request *request)
{
    static const char scheme[] = "Bearer ";
    const char *given = http_request_header(request, "Authorization");
    if (!given || strncasecmp(given, scheme, strlen(scheme)) != 0)
        return NULL;
    given += strlen(scheme);
    return given + strspn(given, " ");
}

/* Digests are compared because they have one length, whatever that of the keys. */
static size_t number_of(const struct access *access, const char *key)
{
    if (!key || access->keys.count == 0)
        return 0;
    struct key_digest digest = digest_of(key);
    size_t number = 0;
    for (size_t i = 0; i < access->keys.count; i++)
        number = CRYPTO_memcmp(&digest, &access->keys.items[i], sizeof digest) == 0 ? i + 1 : number;
    return number;
}

size_t access_key_number(const struct access *access, const struct http_request *request)
{
    size_t number = number_of(access, bearer_of(request));
    return number ? number : number_of(access, http_request_header(request, "X-Api-Key"));
}

bool access_check_key(const struct access *access, const struct http_request *request,
                      struct http_fault *fault)
{
    if (access->keys.count == 0 || access_key_number(access, request) > 0)
        return true;
    if (bearer_of(request) || http_request_header(request, "X-Api-Key"))
        return HTTP_REFUSE(fault, HTTP_UNAUTHORIZED, "the API key is wrong");
    return HTTP_REFUSE(
        fault, HTTP_UNAUTHORIZED,
        "this server needs an API key; send the header Authorization: Bearer KEY, or x-api-key: KEY");
}

static bool is_admin_key(const struct access *access, const char *key)
{
    if (!key)
        return false;
    struct key_digest digest = digest_of(key);
    return CRYPTO_memcmp(&digest, &access->admin_key, sizeof digest) == 0;
}

bool access_check_admin_key(const struct access *access, const struct http_request *request,
                            struct http_fault *fault)
{
    if (!access->has_admin_key)
        return access_check_key(access, request, fault);
    if (is_admin_key(access, bearer_of(request)) ||
        is_admin_key(access, http_request_header(request, "X-Api-Key")))
        return true;
    return HTTP_REFUSE(
        fault, access_key_number(access, request) > 0 ? HTTP_NOT_ALLOWED : HTTP_UNAUTHORIZED,
        "this route needs the key of --admin-api-key; send the header Authorization: Bearer KEY");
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
    http_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST, DELETE");
    http_add_header(exchange, "Access-Control-Max-Age", "%d", PREFLIGHT_SECONDS);
    http_reply(exchange, HTTP_NOCONTENT, &(struct buffer){0});
}
