/* The status page: one document, which fetches nothing but this server's own routes. Its source is in
 * page/. */
#pragma once

#include "coordinator/http/exchange.h"

/* Made by cmake/EmbedPage.cmake. Each ends with a NUL. */
extern const unsigned char page_html[];
extern const unsigned char page_css[];
extern const unsigned char page_js[];

/* The handler of its route. */
void page_send(void *unused, struct http_exchange *exchange);
