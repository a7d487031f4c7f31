#include "coordinator/schedule/page_pool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"

struct page {
    int32_t holders;
    uint64_t before; /* the prefix that its tokens follow */
    uint64_t after;  /* the prefix that ends with them; 0 unless published */
    struct page_key key;
    uint32_t hash; /* of `before` and `key` */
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
    struct bucket *buckets;
    uint32_t
        bucket_count; /* a power of two that keeps up with `touched`, so a little use takes little memory */
    TAILQ_HEAD(, page) idle; /* unpublished pages first, then published ones from the least recently used */
};

struct page_pool *page_pool_create(int32_t pages)
{
    struct page_pool *pool = memory_new(1, sizeof *pool);
    pool->count = pool->available = pages;
    pool->pages = memory_new((size_t)pages, sizeof *pool->pages);
    pool->bucket_count = 1;
    pool->buckets = memory_new(pool->bucket_count, sizeof *pool->buckets);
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

static struct bucket *bucket_of(const struct page_pool *pool, uint32_t hash)
{
    return &pool->buckets[hash & (pool->bucket_count - 1)];
}

static void double_buckets(struct page_pool *pool)
{
    free(pool->buckets);
    pool->bucket_count *= 2;
    pool->buckets = memory_new(pool->bucket_count, sizeof *pool->buckets);
    for (struct page *page = pool->pages; page < pool->pages + pool->touched; page++)
        if (page->after)
            LIST_INSERT_HEAD(bucket_of(pool, page->hash), page, bucket);
}

int32_t page_pool_take(struct page_pool *pool)
{
    struct page *page = TAILQ_FIRST(&pool->idle);
    if (pool->touched < pool->count && (!page || page->after)) {
        if ((uint32_t)pool->touched == pool->bucket_count)
            double_buckets(pool);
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
    CHECK(shared->after || shared->holders > 0);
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

static uint32_t hash_of(uint64_t prefix, const struct page_key *key)
{
    uint64_t supplied;
    memcpy(&supplied, key->supplied.bytes, sizeof supplied);
    prefix ^= supplied;
    for (int i = 0; i < KV_PAGE_TOKENS; i++)
        prefix = random_at(prefix, (uint64_t)key->tokens[i]);
    return (uint32_t)prefix;
}

int32_t page_pool_find(const struct page_pool *pool, uint64_t *prefix, struct page_key key)
{
    for (struct page *page = LIST_FIRST(bucket_of(pool, hash_of(*prefix, &key))); page;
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
    CHECK(published->holders > 0 && !published->after);
    published->hash = hash_of(*prefix, &key);
    published->before = *prefix;
    published->after = *prefix = ++pool->prefixes;
    published->key = key;
    LIST_INSERT_HEAD(bucket_of(pool, published->hash), published, bucket);
}
