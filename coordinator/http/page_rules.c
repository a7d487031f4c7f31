#include "coordinator/http/page_rules.h"

#include <arpa/inet.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/json.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
/* /ui sends this header. A page of another origin cannot, because the browser would first ask in a
 * preflight. */
#define OWN_PAGE_HEADER "X-Trireme-Page"

/* Nobody can register these names. The last two are what a container calls the machine that it runs on. */
static const char *const local_names[] = {"localhost", "*.localhost", "localhost.localdomain",
                                          "host.docker.internal", "host.containers.internal"};

/* Returns the name in "NAME:PORT", without a final dot or an IPv6 address's brackets. The caller frees it. */
static char *name_of(const char *authority)
{
    bool bracketed = *authority == '[';
    char *name = memory_duplicate_string(authority + bracketed);
    size_t length = strcspn(name, bracketed ? "]" : ":");
    name[length - (length > 0 && name[length - 1] == '.')] = '\0';
    return name;
}

/* What follows the scheme, or NULL. */
static const char *authority_of(const char *origin)
{
    const char *mark = strstr(origin, "://");
    return mark ? mark + strlen("://") : NULL;
}

static bool add_origin(struct page_rules *rules, const char *origin, struct error *error)
{
    const char *authority = authority_of(origin);
    if (authority ? strpbrk(authority, "/*") != NULL : strcmp(origin, "*") != 0)
        return FAIL(
            error,
            "--allowed-origins has \"%s\"; an origin is * or like https://example.com:8443, with no path",
            origin);
    ARRAY_PUSH(&rules->origins, memory_duplicate_string(origin));
    /* A page from an allowed origin gains nothing by rebinding its name, so that name is allowed as a host
     * too. */
    ARRAY_PUSH(&rules->hosts, name_of(authority ? authority : origin));
    return true;
}

static bool add_host(struct page_rules *rules, const char *host, struct error *error)
{
    const char *name = strncmp(host, "*.", 2) == 0 ? host + 2 : host;
    const char *rest = name + strspn(name, NAME_CHARACTERS);
    const char *end = *rest == ':' ? rest + 1 + strspn(rest + 1, "0123456789") : rest;
    if (strcmp(host, "*") != 0 && (rest == name || *end))
        return FAIL(error, "--allowed-hosts has \"%s\"; a host is like llm.example.com, *.example.com or *",
                    host);
    ARRAY_PUSH(&rules->hosts, name_of(host));
    return true;
}

/* vLLM takes a flag's values as one JSON list, so each value may be such a list. */
static bool add_all(struct page_rules *rules, const char *flag, struct name_list values,
                    bool (*add)(struct page_rules *rules, const char *value, struct error *error),
                    struct error *error)
{
    bool ok = true;
    for (int32_t i = 0; ok && i < values.count; i++) {
        const char *text = values.items[i];
        cJSON *list = *text == '[' ? json_parse(text, strlen(text), error) : NULL;
        ok = *text == '[' ? list != NULL : add(rules, text, error);
        if (*text == '[' && !list)
            error_prefix(error, "%s", flag);
        for (const cJSON *item = list ? list->child : NULL; ok && item; item = item->next)
            ok = cJSON_IsString(item) ? add(rules, cJSON_GetStringValue(item), error)
                                      : FAIL(error, "%s has a value that is no string", flag);
        cJSON_Delete(list);
    }
    return ok;
}

bool page_rules_init(struct page_rules *rules, const struct http_options *options, struct error *error)
{
    /* A foreign page does not have the key, and could not send it without a preflight. */
    rules->checks_origin = options->keys.count == 0;
    rules->checks_host = options->hosts.count > 0;
    return add_all(rules, "--allowed-origins", options->origins, add_origin, error) &&
           add_all(rules, "--allowed-hosts", options->hosts, add_host, error);
}

void page_rules_set_address(struct page_rules *rules, const char *host, bool is_plain_loopback)
{
    /* Beyond loopback a server has names that it cannot know, so `Host` is not checked. With TLS, the browser
     * checks the name. */
    rules->checks_host |= is_plain_loopback && rules->checks_origin;
    char own_name[HOST_NAME_MAX + 1] = "";
    gethostname(own_name, sizeof own_name - 1);
    ARRAY_PUSH(&rules->hosts, name_of(own_name));
    ARRAY_PUSH(&rules->hosts, name_of(host));
}

void page_rules_free(struct page_rules *rules)
{
    for (size_t i = 0; i < rules->origins.count; i++)
        free(rules->origins.items[i]);
    for (size_t i = 0; i < rules->hosts.count; i++)
        free(rules->hosts.items[i]);
    free(rules->origins.items);
    free(rules->hosts.items);
}

const char *page_rules_find_origin(const struct page_rules *rules, const char *origin)
{
    for (size_t i = 0; i < rules->origins.count; i++)
        if (strcmp(rules->origins.items[i], "*") == 0 || strcasecmp(rules->origins.items[i], origin) == 0)
            return rules->origins.items[i];
    return NULL;
}

/* A `*` at the start of the pattern stands for any text. */
static bool name_fits(const char *pattern, const char *name)
{
    if (*pattern != '*')
        return strcasecmp(pattern, name) == 0;
    size_t ending = strlen(pattern + 1);
    return strlen(name) >= ending && strcasecmp(pattern + 1, name + strlen(name) - ending) == 0;
}

static bool is_known_name(const struct page_rules *rules, const char *name)
{
    struct in6_addr address;
    bool known = inet_pton(AF_INET, name, &address) == 1 || inet_pton(AF_INET6, name, &address) == 1;
    for (size_t i = 0; i < COUNT_OF(local_names); i++)
        known = known || name_fits(local_names[i], name);
    for (size_t i = 0; i < rules->hosts.count; i++)
        known = known || name_fits(rules->hosts.items[i], name);
    return known;
}

static bool origin_is_at(const char *origin, const char *host)
{
    const char *authority = origin ? authority_of(origin) : NULL;
    return authority && host && strcasecmp(authority, host) == 0;
}

static bool is_allowed_host(const struct page_rules *rules, const char *host, const char *origin)
{
    char *name = name_of(host);
    /* Public DNS has no names without a dot, and proxies send them: nginx sends that of its `upstream`. A
     * page that was itself loaded under such a name is refused all the same. */
    bool allowed = is_known_name(rules, name) || (!strchr(name, '.') && !origin_is_at(origin, host));
    free(name);
    return allowed;
}

/* Whether the page came from the address that it calls. A proxy may have changed `Host`, so there are more
 * ways to tell, none of which is open to a page of another origin. */
static bool is_own_page(const struct http_request *request, const char *origin)
{
    const char *site = http_request_header(request, "Sec-Fetch-Site");
    if (site) /* browsers send it to HTTPS and to loopback */
        return strcmp(site, "same-origin") == 0;
    return origin_is_at(origin, http_request_header(request, "Host")) ||
           origin_is_at(origin, http_request_header(request, "X-Forwarded-Host")) ||
           http_request_header(request, OWN_PAGE_HEADER);
}

bool page_rules_check(const struct page_rules *rules, const struct http_request *request,
                      struct http_fault *fault)
{
    const char *host = http_request_header(request, "Host");
    const char *origin = http_request_header(request, "Origin");
    if (rules->checks_host && host && !is_allowed_host(rules, host, origin))
        return HTTP_REFUSE(fault, HTTP_NOT_ALLOWED,
                           "the request's Host is %.200s, which is no name of this server; to allow it, add "
                           "it to --allowed-hosts",
                           host);
    if (rules->checks_origin && origin && !page_rules_find_origin(rules, origin) &&
        !is_own_page(request, origin))
        return HTTP_REFUSE(fault, HTTP_NOT_ALLOWED,
                           "the request comes from a web page at %.200s; to allow it, add that origin to "
                           "--allowed-origins",
                           origin);
    return true;
}
