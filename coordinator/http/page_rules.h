/* Keeps foreign web pages away from a server that has no API key. A browser lets any page send a simple POST
 * to any address, and names the page in `Origin`. A page can also point its own domain at 127.0.0.1 ("DNS
 * rebinding") and then read the replies; that shows in `Host`. */
#pragma once

#include "base/memory.h"
#include "coordinator/http/request.h"

struct page_rules {
    ARRAY(char *) origins;
    ARRAY(char *) hosts; /* allowed in `Host`, besides IP addresses and names of loopback */
    bool checks_origin;
    bool checks_host;
};

/* `rules` must be all zeros, and must be freed even after a failure. */
bool page_rules_init(struct page_rules *rules, const struct http_options *options, struct error *error);
/* Tells the rules where the server listens. `host` is --host. */
void page_rules_set_address(struct page_rules *rules, const char *host, bool is_plain_loopback);
void page_rules_free(struct page_rules *rules);

/* The entry of --allowed-origins that covers `origin`, or NULL. */
const char *page_rules_find_origin(const struct page_rules *rules, const char *origin);
bool page_rules_check(const struct page_rules *rules, const struct http_request *request,
                      struct http_fault *fault);
