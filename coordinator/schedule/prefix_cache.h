/* Which of the pool's pages a sequence can share: how its pages are named, found and published. */
#pragma once

#include "coordinator/schedule/page_pool.h"
#include "coordinator/schedule/sequence.h"

struct prefix_cache {
    struct page_pool *pool;
    bool has_pages; /* an encoder has none */
    bool is_on;     /* otherwise only the sequences of one fork group share */
};

/* How many of the sequence's first `most` pages it holds now. */
int32_t prefix_cache_count(const struct prefix_cache *cache, const struct sequence *sequence, int32_t most);

/* Whether the next page that `running` will publish looks like one that `waiting` could share. The pages
 * before it are not compared. */
bool prefix_cache_will_serve(const struct prefix_cache *cache, const struct sequence *running,
                             const struct sequence *waiting);

/* Gives the sequence those pages, if the pool has room for the rest of the `needed` too. */
bool prefix_cache_claim(const struct prefix_cache *cache, struct sequence *sequence, int32_t most,
                        int32_t needed);

/* A page is published as soon as it is planned: whoever finds it runs in the same step or a later one. */
void prefix_cache_publish(const struct prefix_cache *cache, struct sequence *sequence);
