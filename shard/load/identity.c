#include "shard/load/identity.h"

#include <stdlib.h>

/* The places in `identity.sums`. */
enum {
    SUM_OWN,            /* what no other shard holds */
    SUM_HEAD,           /* likewise */
    SUM_EMBEDDING,      /* the first stage's, split among its shards */
    SUM_EMBEDDING_COPY, /* a later stage's, which may be split at other rows */
    SUM_COMMON,         /* what every shard of this stage holds */
    SUM_FIRST_KV_HEAD,  /* one for each, over this stage's layers */
};

static size_t sum_count(const struct identity *identity)
{
    return (size_t)SUM_FIRST_KV_HEAD + identity->kv_heads;
}

struct identity identity_create(const struct model_config *config, const struct partition *partition)
{
    struct identity identity = {
        .kv_heads = config->kv_heads, .own_kv_heads = partition->heads.kv, .embeds = partition->embeds};
    identity.sums = memory_new(sum_count(&identity), sizeof *identity.sums);
    return identity;
}

void identity_free(struct identity *identity)
{
    free((void *)identity->sums);
    identity->sums = NULL;
}

static void add_to(struct identity *identity, int32_t sum, uint64_t key, struct byte_block block)
{
    atomic_fetch_add(&identity->sums[sum], fingerprint_block(key, block));
}

static void add_by_kv_head(struct holding holding, uint64_t key, struct byte_block block)
{
    int32_t size = holding.config->head_size;
    int32_t end = block.rows.first + block.rows.count;
    while (block.rows.first < end) {
        int32_t row = block.rows.first - holding.first_row;
        block.rows.count = MIN(size - row % size, end - block.rows.first);
        add_to(holding.identity, SUM_FIRST_KV_HEAD + row / size, key, block);
        block.bytes = (const char *)block.bytes + block.rows.count * block.stride;
        block.rows.first += block.rows.count;
    }
}

/* A tower has as many KV heads as query heads, so no two shards hold the same one. Only the first shard holds
 * its connector. */
static void add_along(struct holding holding, enum axis rows, enum axis columns, uint64_t key,
                      struct byte_block block)
{
    struct identity *identity = holding.identity;
    enum module module = holding.parameter->parts[holding.part].module;
    bool is_tower = holding.config->is_tower;
    if (rows == AXIS_KV && !is_tower)
        add_by_kv_head(holding, key, block);
    else if (module == MODULE_EMBEDDING && !is_tower)
        add_to(identity, identity->embeds ? SUM_EMBEDDING : SUM_EMBEDDING_COPY, key, block);
    else if (axis_is_split(rows) || axis_is_split(columns) || (module == MODULE_HEAD && is_tower))
        add_to(identity, SUM_OWN, key, block);
    else
        add_to(identity, SUM_COMMON, key, block);
}

void identity_add(struct holding holding, uint64_t key, struct byte_block block)
{
    add_along(holding, holding.parameter->parts[holding.part].rows, holding.parameter->columns, key, block);
}

void identity_add_rows(struct holding holding, uint64_t key, const void *bytes, struct range rows,
                       size_t width)
{
    add_along(holding, holding.parameter->parts[holding.part].rows, AXIS_NONE, key,
              (struct byte_block){bytes, width, rows, 0, width});
}

void identity_add_columns(struct holding holding, uint64_t key, const void *bytes, size_t first_byte,
                          size_t width)
{
    add_along(holding, AXIS_NONE, holding.parameter->columns, key,
              (struct byte_block){bytes, width, {0, 1}, first_byte, width});
}

void identity_add_head(struct identity *identity, uint64_t key, struct byte_block block)
{
    add_to(identity, SUM_HEAD, key, block);
}

/* Every shard's sums, [shards, count], and the KV heads that each holds. */
struct gathered {
    uint64_t *sums;
    struct range *kv_heads;
    size_t count;
};

static bool holds(const struct gathered *all, int32_t shard, size_t sum)
{
    int32_t head = (int32_t)sum - SUM_FIRST_KV_HEAD;
    struct range held = all->kv_heads[shard];
    return sum == SUM_COMMON || (head >= held.first && head < held.first + held.count);
}

/* Adds a sum that several of a stage's shards may hold to `*total`, once. */
static bool add_once(const struct gathered *all, struct range stage, size_t sum, uint64_t *total,
                     struct error *error)
{
    int32_t first = -1;
    for (int32_t shard = stage.first; shard < stage.first + stage.count; shard++) {
        if (!holds(all, shard, sum))
            continue;
        if (first < 0) {
            first = shard;
            *total += all->sums[shard * all->count + sum];
        } else if (all->sums[shard * all->count + sum] != all->sums[first * all->count + sum]) {
            return FAIL(error, "shard %d has another checkpoint than shard %d; give all the same files",
                        shard, first);
        }
    }
    return true;
}

static uint64_t total_of(const struct gathered *all, int32_t shards, size_t sum)
{
    uint64_t total = 0;
    for (int32_t shard = 0; shard < shards; shard++)
        total += all->sums[shard * all->count + sum];
    return total;
}

bool identity_combine(struct identity *identity, struct collectives *stage, struct error *error)
{
    struct collectives *job = collectives_job(stage);
    size_t count = sum_count(identity);
    uint64_t *mine = memory_new(count, sizeof *mine);
    for (size_t sum = 0; sum < count; sum++)
        mine[sum] = identity->sums[sum];
    struct gathered all = {memory_new(job->count * count, sizeof *all.sums),
                           memory_new((size_t)job->count, sizeof *all.kv_heads), count};
    job->all_gather(job, mine, all.sums, count * sizeof *mine);
    job->all_gather(job, &identity->own_kv_heads, all.kv_heads, sizeof *all.kv_heads);

    uint64_t embedding = total_of(&all, job->count, SUM_EMBEDDING);
    uint64_t copy = total_of(&all, job->count, SUM_EMBEDDING_COPY);
    identity->head = total_of(&all, job->count, SUM_HEAD);
    identity->body = total_of(&all, job->count, SUM_OWN) + embedding;
    bool ok = copy == 0 || copy == embedding ||
              FAIL(error, "the last stage has another checkpoint than the first; give all the same files");
    for (int32_t first = 0; first < job->count; first += stage->count)
        for (size_t sum = SUM_COMMON; ok && sum < count; sum++)
            ok = add_once(&all, (struct range){first, stage->count}, sum, &identity->body, error);
    free(mine);
    free(all.sums);
    free(all.kv_heads);
    return ok;
}
