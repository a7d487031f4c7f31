#include "coordinator/schedule/cache/page_pool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"

_Static_assert(sizeof(struct block_name) == 2 * sizeof(uint64_t) + sizeof(struct block_inputs),
               "a name has no padding");

struct block {
    int32_t holders;
    int32_t page_count;
    int32_t first_page; /* the others follow by `next_page` */
    uint32_t hash;      /* of `name` */
    uint64_t prefix;    /* 0 unless published */
    struct block_name name;
    LIST_ENTRY(block) bucket;
    TAILQ_ENTRY(block) queue; /* among the cached blocks or the unused ones */
};

LIST_HEAD(bucket, block);
TAILQ_HEAD(block_queue, block);

struct page_pool {
    int32_t page_count;
    int32_t available;
    /* Pages from this number on have never been used, so the shards have not touched their memory. */
    int32_t touched_pages;
    int32_t free_count; /* touched pages that are in no block */
    int32_t first_free;
    int32_t *next_page; /* [pages] links the pages of one block, and the free pages */

    int32_t block_count;
    int32_t touched_blocks;
    struct block *blocks;
    struct block_queue unused;
    struct block_queue cached; /* published and not held, from the least recently used */
    uint64_t prefixes;
    struct bucket *buckets;
    /* A power of two that grows with `touched_blocks`, so that a lightly used pool takes little memory. */
    uint32_t bucket_count;
};

struct page_pool *page_pool_create(int32_t pages, int32_t empty_blocks)
{
    struct page_pool *pool = memory_new(1, sizeof *pool);
    pool->page_count = pool->available = pages;
    pool->next_page = memory_new((size_t)pages, sizeof *pool->next_page);
    pool->block_count = pages + empty_blocks;
    pool->blocks = memory_new((size_t)pool->block_count, sizeof *pool->blocks);
    pool->bucket_count = 1;
    pool->buckets = memory_new(pool->bucket_count, sizeof *pool->buckets);
    TAILQ_INIT(&pool->unused);
    TAILQ_INIT(&pool->cached);
    return pool;
}

void page_pool_destroy(struct page_pool *pool)
{
    free(pool->next_page);
    free(pool->blocks);
    free(pool->buckets);
    free(pool);
}

int32_t page_pool_available(const struct page_pool *pool)
{
    return pool->available;
}

int32_t page_pool_cached(const struct page_pool *pool)
{
    return pool->available - pool->free_count - (pool->page_count - pool->touched_pages);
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
    for (struct block *block = pool->blocks; block < pool->blocks + pool->touched_blocks; block++)
        if (block->prefix)
            LIST_INSERT_HEAD(bucket_of(pool, block->hash), block, bucket);
}

/* Frees the block's pages. The block must have no holder, and must not be published. */
static void dissolve(struct page_pool *pool, struct block *block)
{
    for (int32_t i = 0, page = block->first_page; i < block->page_count; i++) {
        int32_t next = pool->next_page[page];
        pool->next_page[page] = pool->first_free;
        pool->first_free = page;
        page = next;
    }
    pool->free_count += block->page_count;
    TAILQ_INSERT_HEAD(&pool->unused, block, queue);
}

static void evict(struct page_pool *pool, struct block *block)
{
    CHECK(block);
    TAILQ_REMOVE(&pool->cached, block, queue);
    LIST_REMOVE(block, bucket);
    block->prefix = 0;
    dissolve(pool, block);
}

static int32_t take_page(struct page_pool *pool)
{
    if (pool->free_count == 0)
        return pool->touched_pages++;
    int32_t page = pool->first_free;
    pool->first_free = pool->next_page[page];
    pool->free_count--;
    return page;
}

int32_t page_pool_take(struct page_pool *pool, int32_t pages)
{
    while (pool->free_count + (pool->page_count - pool->touched_pages) < pages ||
           (TAILQ_EMPTY(&pool->unused) && pool->touched_blocks == pool->block_count))
        evict(pool, TAILQ_FIRST(&pool->cached));
    struct block *block = TAILQ_FIRST(&pool->unused);
    if (block) {
        TAILQ_REMOVE(&pool->unused, block, queue);
    } else {
        if ((uint32_t)pool->touched_blocks == pool->bucket_count)
            double_buckets(pool);
        block = &pool->blocks[pool->touched_blocks++];
    }
    block->holders = 1;
    block->page_count = pages;
    for (int32_t i = 0; i < pages; i++) {
        int32_t page = take_page(pool);
        pool->next_page[page] = block->first_page;
        block->first_page = page;
    }
    pool->available -= pages;
    return (int32_t)(block - pool->blocks);
}

void page_pool_share(struct page_pool *pool, int32_t block)
{
    struct block *shared = &pool->blocks[block];
    CHECK(shared->prefix || shared->holders > 0);
    if (shared->holders++ == 0) {
        TAILQ_REMOVE(&pool->cached, shared, queue);
        pool->available -= shared->page_count;
    }
}

void page_pool_release(struct page_pool *pool, int32_t block)
{
    struct block *released = &pool->blocks[block];
    CHECK(released->holders > 0);
    if (--released->holders > 0)
        return;
    pool->available += released->page_count;
    if (released->prefix)
        TAILQ_INSERT_TAIL(&pool->cached, released, queue);
    else
        dissolve(pool, released);
}

int32_t page_pool_holders(const struct page_pool *pool, int32_t block)
{
    return pool->blocks[block].holders;
}

void page_pool_list(const struct page_pool *pool, int32_t block, int32_t *pages)
{
    const struct block *listed = &pool->blocks[block];
    for (int32_t i = 0; i < listed->page_count; i++)
        pages[i] = i == 0 ? listed->first_page : pool->next_page[pages[i - 1]];
}

static uint32_t hash_of(const struct block_name *name)
{
    uint64_t hash;
    memcpy(&hash, name->inputs.supplied.bytes, sizeof hash);
    hash ^= name->prefix + (name->group << 48);
    for (int i = 0; i < KV_PAGE_TOKENS; i++)
        hash = random_at(hash, (uint64_t)name->inputs.tokens[i]);
    return (uint32_t)hash;
}

static struct block *find(const struct page_pool *pool, const struct block_name *name, uint32_t hash)
{
    struct block *block = LIST_FIRST(bucket_of(pool, hash));
    while (block && (block->hash != hash || memcmp(&block->name, name, sizeof *name) != 0))
        block = LIST_NEXT(block, bucket);
    return block;
}

int32_t page_pool_find(const struct page_pool *pool, const struct block_name *name)
{
    const struct block *block = find(pool, name, hash_of(name));
    return block ? (int32_t)(block - pool->blocks) : NO_BLOCK;
}

int32_t page_pool_publish(struct page_pool *pool, int32_t block, const struct block_name *name)
{
    uint32_t hash = hash_of(name);
    struct block *equal = find(pool, name, hash);
    if (equal && equal->holders > 0)
        return (int32_t)(equal - pool->blocks);
    struct block *published = &pool->blocks[block];
    CHECK(published->holders > 0 && !published->prefix);
    /* An equal block that nobody holds could soon be evicted, and every block whose name builds on it would
     * be lost too. */
    published->prefix = equal ? equal->prefix : ++pool->prefixes;
    if (equal)
        evict(pool, equal);
    published->hash = hash;
    published->name = *name;
    LIST_INSERT_HEAD(bucket_of(pool, hash), published, bucket);
    return block;
}

void page_pool_evict(struct page_pool *pool, int32_t block)
{
    CHECK(pool->blocks[block].prefix && pool->blocks[block].holders == 0);
    evict(pool, &pool->blocks[block]);
}

uint64_t page_pool_root(uint64_t salt)
{
    return salt | UINT64_C(1) << 63; /* the counter of prefixes never gets this far */
}

uint64_t page_pool_prefix(const struct page_pool *pool, int32_t block)
{
    return pool->blocks[block].prefix;
}
