/* The KV pages: who holds each, and which hold a prefix worth keeping.
 *
 * A full page can be published under its tokens and the prefix before them. A prefix is a number that the
 * pool gives out once, so a look-up compares all of a page's tokens and, through that number, every token
 * before: a hash collision cannot return the wrong page. A published page that nobody holds stays findable
 * until its memory is needed, least recently used first. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/types/kv_page.h"
#include "coordinator/schedule/attachment.h"

enum {
    NO_PAGE = -1
};

/* What a full page was computed from. */
struct page_key {
    int32_t tokens[KV_PAGE_TOKENS];
    struct digest supplied; /* of its rows that are no tokens' embeddings */
};

struct page_pool;

struct page_pool *page_pool_create(int32_t pages);
void page_pool_destroy(struct page_pool *pool);

/* Pages that nobody holds, published or not. */
int32_t page_pool_available(const struct page_pool *pool);

/* A page to write in; one must be available. */
int32_t page_pool_take(struct page_pool *pool);
/* Becomes one more holder of a page that `page_pool_find` gave, or that has a holder. */
void page_pool_share(struct page_pool *pool, int32_t page);
void page_pool_release(struct page_pool *pool, int32_t page);
int32_t page_pool_holders(const struct page_pool *pool, int32_t page);

/* The empty prefix. Sequences with different salts share nothing. */
uint64_t page_pool_root(uint64_t salt);

/* These two take the key of a page that follows `*prefix`, and move that past it. */

/* NO_PAGE, with `*prefix` unchanged, if no page has that key. */
int32_t page_pool_find(const struct page_pool *pool, uint64_t *prefix, struct page_key key);
/* If an equal page is published already, that one stays. */
void page_pool_publish(struct page_pool *pool, int32_t page, uint64_t *prefix, struct page_key key);
