#include "shard/load/identity.h"

#include <stdlib.h>

/* The places in `identity.sums`. */
enum {
    SUM_OWN,            /* weights of the body that no other shard holds */
    SUM_HEAD,           /* weights of a classifier or of Dense modules, which no other shard holds */
    SUM_EMBEDDING,      /* the first stage's, split among its shards */
    SUM_EMBEDDING_COPY, /* a later stage's, which may be split at other rows */
    SUM_COMMON,         /* what every shard of this stage holds */
    SUM_FIRST_KV_HEAD,  /* one for each head of each block spec, over this stage's layers */
};

struct identity identity_create(const struct model_slice *slice)
{
    struct partition whole = partition_whole(slice->config);
    struct identity identity = {.sum_count = SUM_FIRST_KV_HEAD, .embeds = slice->partition.embeds};
    for (int32_t block = 0; block < slice->config->stack.block_count; block++) {
        identity.first_head_sum[block] = (int32_t)identity.sum_count;
        identity.own_kv_heads[block] = slice->partition.blocks[block].heads.kv;
        identity.sum_count += (size_t)whole.blocks[block].heads.kv.count;
    }
    identity.sums = memory_new(identity.sum_count, sizeof *identity.sums);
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
    /* A tower has as many KV heads as query heads, so no two shards hold the same one. */
    CHECK(holding.spec->owner == OWNER_TEXT_MODEL);
    int32_t size = holding.spec->parts[holding.part].rows.unit;
    int32_t first_sum = holding.identity->first_head_sum[holding.spec->block];
    int32_t end = block.rows.first + block.rows.count;
    while (block.rows.first < end) {
        int32_t row = block.rows.first - holding.first_row;
        block.rows.count = MIN(size - row % size, end - block.rows.first);
        add_to(holding.identity, first_sum + row / size, key, block);
        block.bytes = (const char *)block.bytes + block.rows.count * block.stride;
        block.rows.first += block.rows.count;
    }
}

static void add_along(struct holding holding, enum axis_split rows, enum axis_split columns, uint64_t key,
                      struct byte_block block)
{
    struct identity *identity = holding.identity;
    const struct tensor_spec *spec = holding.spec;
    if (spec->owner == OWNER_TASK_HEAD)
        add_to(identity, SUM_HEAD, key, block);
    else if (rows == SPLIT_SHARED_HEADS)
        add_by_kv_head(holding, key, block);
    else if (spec->is_embedding)
        add_to(identity, identity->embeds ? SUM_EMBEDDING : SUM_EMBEDDING_COPY, key, block);
    else if (rows != SPLIT_NONE || columns != SPLIT_NONE || spec->on_one_shard)
        add_to(identity, SUM_OWN, key, block);
    else
        add_to(identity, SUM_COMMON, key, block);
}

void identity_add(struct holding holding, uint64_t key, struct byte_block block)
{
    add_along(holding, holding.spec->parts[holding.part].rows.split, holding.spec->columns.split, key, block);
}

void identity_add_rows(struct holding holding, uint64_t key, const void *bytes, struct range rows,
                       size_t width)
{
    add_along(holding, holding.spec->parts[holding.part].rows.split, SPLIT_NONE, key,
              (struct byte_block){bytes, width, rows, 0, width});
}

void identity_add_columns(struct holding holding, uint64_t key, const void *bytes, size_t first_byte,
                          size_t width)
{
    add_along(holding, SPLIT_NONE, holding.spec->columns.split, key,
              (struct byte_block){bytes, width, {0, 1}, first_byte, width});
}

/* A shard's part in one sum. */
struct term {
    uint64_t value;
    uint64_t is_held; /* of a sum that several shards may hold: whether this one does */
};

/* Every shard's terms, [shards, count]. */
struct gathered {
    struct term *terms;
    size_t count;
};

static struct term term_of(const struct gathered *all, int32_t shard, size_t sum)
{
    return all->terms[shard * all->count + sum];
}

static struct gathered gather(const struct identity *identity, struct collectives *job)
{
    size_t count = identity->sum_count;
    struct term *mine = memory_new(count, sizeof *mine);
    for (size_t sum = 0; sum < count; sum++)
        mine[sum] = (struct term){identity->sums[sum], sum == SUM_COMMON};
    for (int32_t block = 0; block < STACK_MAX_BLOCK_SPECS; block++) {
        struct range heads = identity->own_kv_heads[block];
        for (int32_t head = heads.first; head < heads.first + heads.count; head++)
            mine[identity->first_head_sum[block] + head].is_held = true;
    }
    struct gathered all = {memory_new(job->count * count, sizeof *all.terms), count};
    job->all_gather(job, mine, all.terms, count * sizeof *mine);
    free(mine);
    return all;
}

/* Adds a sum that several of a stage's shards may hold to `*total`, once. */
static bool add_once(const struct gathered *all, struct range stage, size_t sum, uint64_t *total,
                     struct error *error)
{
    int32_t first = -1;
    for (int32_t shard = stage.first; shard < stage.first + stage.count; shard++) {
        if (!term_of(all, shard, sum).is_held)
            continue;
        if (first < 0) {
            first = shard;
            *total += term_of(all, shard, sum).value;
        } else if (term_of(all, shard, sum).value != term_of(all, first, sum).value) {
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
        total += term_of(all, shard, sum).value;
    return total;
}

bool identity_combine(struct identity *identity, struct collectives *stage, struct error *error)
{
    struct collectives *job = collectives_job(stage);
    struct gathered all = gather(identity, job);

    uint64_t embedding = total_of(&all, job->count, SUM_EMBEDDING);
    uint64_t copy = total_of(&all, job->count, SUM_EMBEDDING_COPY);
    identity->head = total_of(&all, job->count, SUM_HEAD);
    identity->body = total_of(&all, job->count, SUM_OWN) + embedding;
    bool ok = copy == 0 || copy == embedding ||
              FAIL(error, "the last stage has another checkpoint than the first; give all the same files");
    for (int32_t first = 0; first < job->count; first += stage->count)
        for (size_t sum = SUM_COMMON; ok && sum < all.count; sum++)
            ok = add_once(&all, (struct range){first, stage->count}, sum, &identity->body, error);
    free(all.terms);
    return ok;
}
