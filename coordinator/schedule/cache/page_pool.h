/* The KV pages of all cache groups, given out as blocks: who holds each block, and which are worth keeping.
 *
 * A block is the pages in which one group keeps KV_PAGE_TOKENS positions. A complete block can be published
 * under a name. A look-up compares the whole name, so a hash collision cannot return the wrong block. A
 * published block that nobody holds stays findable until its pages are needed, least recently used first.
 *
 * With teams, each member has pages of its own, and page p is on the member at place p % members. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/types/kv_page.h"
#include "coordinator/schedule/attachment.h"

enum {
    NO_BLOCK = -1,
    EVERY_MEMBER = -1,
};

/* What a complete block was computed from, besides the blocks before it. */
struct block_inputs {
    int32_t tokens[KV_PAGE_TOKENS];
    struct digest supplied; /* a hash of its supplied rows, such as an image's */
};

/* Compared byte by byte. A group's rule says what goes into it. */
struct block_name {
    uint64_t group;
    uint64_t prefix; /* from `page_pool_root` or `page_pool_prefix` */
    struct block_inputs inputs;
};

struct page_pool;

/* `pages` are those of each of the `members`. `empty_blocks` is the most blocks without pages that will be
 * held at once. */
struct page_pool *page_pool_create(int32_t pages, int32_t members, int32_t empty_blocks);
void page_pool_destroy(struct page_pool *pool);

/* Pages that nobody holds, published or not: on the member that has the fewest, and on a given one. */
int32_t page_pool_available(const struct page_pool *pool);
int32_t page_pool_available_on(const struct page_pool *pool, int32_t member);
/* Those of the first member's that are in published blocks. */
int32_t page_pool_cached(const struct page_pool *pool);

/* Returns a new block to write in, of `pages` pages on one member or on EVERY_MEMBER. They must be available.
 */
int32_t page_pool_take(struct page_pool *pool, int32_t pages, int32_t member);
/* Adds a holder to a block that `page_pool_find` returned, or that already has a holder. */
void page_pool_share(struct page_pool *pool, int32_t block);
void page_pool_release(struct page_pool *pool, int32_t block);
int32_t page_pool_holders(const struct page_pool *pool, int32_t block);
/* Writes the numbers of the block's pages, member after member, and returns how many they are. */
int32_t page_pool_list(const struct page_pool *pool, int32_t block, int32_t *pages);

/* NO_BLOCK if none has that name. */
int32_t page_pool_find(const struct page_pool *pool, const struct block_name *name);
/* Returns the block that has the name from now on: an equal one that somebody holds, or else `block`. */
int32_t page_pool_publish(struct page_pool *pool, int32_t block, const struct block_name *name);

/* Frees a published block that nobody holds. Its pages are the next to be taken. */
void page_pool_evict(struct page_pool *pool, int32_t block);

/* The id of the empty prefix. Sequences with different salts share nothing. */
uint64_t page_pool_root(uint64_t salt);
/* The id of the prefix that ends with this published block. No block of another name ever gets that id. */
uint64_t page_pool_prefix(const struct page_pool *pool, int32_t block);

/* Whether a drafter's rows of the block are all computed. A new block's are not. */
void page_pool_note_drafted(struct page_pool *pool, int32_t block);
bool page_pool_is_drafted(const struct page_pool *pool, int32_t block);
