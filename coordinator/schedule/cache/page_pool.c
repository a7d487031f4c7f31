#include "coordinator/schedule/cache/page_pool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/types/team.h"

_Static_assert(sizeof(struct block_name) == 2 * sizeof(uint64_t) + sizeof(struct block_inputs),
               "a name has no padding");

struct block {
    int32_t holders;
    int32_t page_count; /* on all members */
    int32_t first_page; /* the others follow by `next_page` */
    int32_t member;
    bool is_drafted;
    uint32_t hash;   /* of `name` */
    uint64_t prefix; /* 0 unless published */
    struct block_name name;
    LIST_ENTRY(block) bucket;
    TAILQ_ENTRY(block) queue; /* among the cached blocks or the unused ones */
};

LIST_HEAD(bucket, block);
TAILQ_HEAD(block_queue, block);

struct member {
    int32_t available;
    /* Its pages from this number on have never been used, so the shards have not touched their memory. */
    int32_t touched_pages;
    int32_t free_count; /* touched pages that are in no block */
    int32_t first_free;
};

struct page_pool {
    int32_t page_count; /* of each member */
    int32_t member_count;
    struct member members[MAX_TEAM_SHARDS];
    int32_t *next_page; /* [all pages] links the pages of one block, and a member's free pages */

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

struct page_pool *page_pool_create(int32_t pages, int32_t members, int32_t empty_blocks)
{
    struct page_pool *pool = memory_new(1, sizeof *pool);
    pool->page_count = pages;
    pool->member_count = members;
    for (int32_t member = 0; member < members; member++)
        pool->members[member].available = pages;
    pool->next_page = memory_new((size_t)pages * members, sizeof *pool->next_page);
    pool->block_count = pages * members + empty_blocks;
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
    int32_t fewest = pool->page_count;
    for (int32_t member = 0; member < pool->member_count; member++)
        fewest = MIN(fewest, pool->members[member].available);
    return fewest;
}

int32_t page_pool_available_on(const struct page_pool *pool, int32_t member)
{
    return pool->members[member].available;
}

/* Pages that are in no block. */
static int32_t unused_on(const struct page_pool *pool, int32_t member)
{
    return pool->members[member].free_count + pool->page_count - pool->members[member].touched_pages;
}

int32_t page_pool_cached(const struct page_pool *pool)
{
    return pool->members[0].available - unused_on(pool, 0);
}

static struct range members_of(const struct page_pool *pool, int32_t member)
{
    return member == EVERY_MEMBER ? (struct range){0, pool->member_count} : (struct range){member, 1};
}

/* `sign` is 1 when the block's last holder has left, and -1 when it gets its first. */
static void count_as_available(struct page_pool *pool, const struct block *block, int32_t sign)
{
    struct range members = members_of(pool, block->member);
    for (int32_t member = members.first; member < members.first + members.count; member++)
        pool->members[member].available += sign * (block->page_count / members.count);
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
        struct member *member = &pool->members[page % pool->member_count];
        pool->next_page[page] = member->first_free;
        member->first_free = page;
        member->free_count++;
        page = next;
    }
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

static int32_t take_page(struct page_pool *pool, int32_t place)
{
    struct member *member = &pool->members[place];
    if (member->free_count == 0)
        return member->touched_pages++ * pool->member_count + place;
    int32_t page = member->first_free;
    member->first_free = pool->next_page[page];
    member->free_count--;
    return page;
}

/* A sequence's blocks go round the members, so one order of eviction frees pages on all of them alike. */
int32_t page_pool_take(struct page_pool *pool, int32_t pages, int32_t member)
{
    struct range members = members_of(pool, member);
    for (int32_t each = members.first; each < members.first + members.count; each++)
        while (unused_on(pool, each) < pages ||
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
    block->is_drafted = false;
    block->page_count = pages * members.count;
    block->member = member;
    for (int32_t i = block->page_count - 1; i >= 0; i--) {
        int32_t page = take_page(pool, members.first + i / pages);
        pool->next_page[page] = block->first_page;
        block->first_page = page;
    }
    count_as_available(pool, block, -1);
    return (int32_t)(block - pool->blocks);
}

void page_pool_share(struct page_pool *pool, int32_t block)
{
    struct block *shared = &pool->blocks[block];
    CHECK(shared->prefix || shared->holders > 0);
    if (shared->holders++ == 0) {
        TAILQ_REMOVE(&pool->cached, shared, queue);
        count_as_available(pool, shared, -1);
    }
}

void page_pool_release(struct page_pool *pool, int32_t block)
{
    struct block *released = &pool->blocks[block];
    CHECK(released->holders > 0);
    if (--released->holders > 0)
        return;
    count_as_available(pool, released, 1);
    if (released->prefix)
        TAILQ_INSERT_TAIL(&pool->cached, released, queue);
    else
        dissolve(pool, released);
}

int32_t page_pool_holders(const struct page_pool *pool, int32_t block)
{
    return pool->blocks[block].holders;
}

int32_t page_pool_list(const struct page_pool *pool, int32_t block, int32_t *pages)
{
    const struct block *listed = &pool->blocks[block];
    for (int32_t i = 0; i < listed->page_count; i++)
        pages[i] = i == 0 ? listed->first_page : pool->next_page[pages[i - 1]];
    return listed->page_count;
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

void page_pool_note_drafted(struct page_pool *pool, int32_t block)
{
    pool->blocks[block].is_drafted = true;
}

bool page_pool_is_drafted(const struct page_pool *pool, int32_t block)
{
    return pool->blocks[block].is_drafted;
}
