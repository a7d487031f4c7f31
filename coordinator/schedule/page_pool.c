#include "coordinator/schedule/page_pool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "common/error.h"
#include "common/memory.h"
#include "common/numbers.h"

struct page {
    int32_t holders;
    uint64_t before; /* the prefix that its tokens follow */
    uint64_t after;  /* the prefix that ends with them; 0 unless published */
    struct page_key key;
    LIST_ENTRY(page) bucket;
    TAILQ_ENTRY(page) idle;
};

LIST_HEAD(bucket, page);

struct page_pool {
    int32_t count;
    int32_t available;
    int32_t touched; /* pages from here on were never used, and neither was their memory on the shards */
    uint64_t prefixes;
    struct page *pages;
    struct bucket *buckets;  /* [count] */
    TAILQ_HEAD(, page) idle; /* unpublished pages first, then published ones from the least recently used */
};

struct page_pool *page_pool_create(int32_t pages)
{
    struct page_pool *pool = memory_new(1, sizeof *pool);
    pool->count = pool->available = pages;
    pool->pages = memory_new((size_t)pages, sizeof *pool->pages);
    pool->buckets = memory_new((size_t)pages, sizeof *pool->buckets);
    TAILQ_INIT(&pool->idle);
    return pool;
}

void page_pool_destroy(struct page_pool *pool)
{
    free(pool->pages);
    free(pool->buckets);
    free(pool);
}

int32_t page_pool_available(const struct page_pool *pool)
{
    return pool->available;
}

int32_t page_pool_take(struct page_pool *pool)
{
    struct page *page = TAILQ_FIRST(&pool->idle);
    if (pool->touched < pool->count && (!page || page->after)) {
        page = &pool->pages[pool->touched++];
    } else {
        CHECK(page);
        TAILQ_REMOVE(&pool->idle, page, idle);
        if (page->after)
            LIST_REMOVE(page, bucket);
    }
    page->after = 0;
    page->holders = 1;
    pool->available--;
    return (int32_t)(page - pool->pages);
}

void page_pool_share(struct page_pool *pool, int32_t page)
{
    struct page *shared = &pool->pages[page];
    CHECK(shared->after);
    if (shared->holders++ == 0) {
        TAILQ_REMOVE(&pool->idle, shared, idle);
        pool->available--;
    }
}

void page_pool_release(struct page_pool *pool, int32_t page)
{
    struct page *released = &pool->pages[page];
    CHECK(released->holders > 0);
    if (--released->holders > 0)
        return;
    if (released->after)
        TAILQ_INSERT_TAIL(&pool->idle, released, idle);
    else
        TAILQ_INSERT_HEAD(&pool->idle, released, idle);
    pool->available++;
}

int32_t page_pool_holders(const struct page_pool *pool, int32_t page)
{
    return pool->pages[page].holders;
}

uint64_t page_pool_root(uint64_t salt)
{
    return salt | UINT64_C(1) << 63; /* the counter of prefixes never gets this far */
}

static struct bucket *bucket_of(const struct page_pool *pool, uint64_t prefix, const struct page_key *key)
{
    uint64_t supplied;
    memcpy(&supplied, key->supplied.bytes, sizeof supplied);
    prefix ^= supplied;
    for (int i = 0; i < KV_PAGE_TOKENS; i++)
        prefix = random_at(prefix, (uint64_t)key->tokens[i]);
    return &pool->buckets[prefix % (uint64_t)pool->count];
}

int32_t page_pool_find(const struct page_pool *pool, uint64_t *prefix, struct page_key key)
{
    for (struct page *page = LIST_FIRST(bucket_of(pool, *prefix, &key)); page;
         page = LIST_NEXT(page, bucket)) {
        if (page->before == *prefix && memcmp(&page->key, &key, sizeof key) == 0) {
            *prefix = page->after;
            return (int32_t)(page - pool->pages);
        }
    }
    return NO_PAGE;
}

void page_pool_publish(struct page_pool *pool, int32_t page, uint64_t *prefix, struct page_key key)
{
    if (page_pool_find(pool, prefix, key) != NO_PAGE)
        return;
    struct page *published = &pool->pages[page];
    struct bucket *home = bucket_of(pool, *prefix, &key);
    CHECK(published->holders > 0 && !published->after);
    published->before = *prefix;
    published->after = *prefix = ++pool->prefixes;
    published->key = key;
    LIST_INSERT_HEAD(home, published, bucket);
}
