#include "model/blocks/kind.h"
#include "model/lister.h"

static struct block_spec dense_form(const struct block_spec *block)
{
    return (struct block_spec){BLOCK_LATENT, .latent = block->sparse.latent};
}

/* The indexer adds about a twentieth. */
static double work(const struct block_spec *block)
{
    struct block_spec dense = dense_form(block);
    return block_kind_latent.work(&dense);
}

static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    struct block_spec dense = dense_form(block);
    return block_kind_latent.share(&dense, place);
}

static void list(struct lister *lister, struct block_slice *block)
{
    const struct sparse_spec *spec = &block->spec->sparse;
    int32_t heads = block->share->heads.queries.count;
    list_latent(lister, &spec->latent, block);
    list_scratch(lister, 2, heads * (spec->latent.rank + spec->latent.rotated));
    list_scratch(lister, 3, heads * spec->latent.rank);
    list_selection(lister, spec->indexer.most_selected);
    if (spec->selection == SELECTION_EARLIER)
        return;

    struct tensor_axis key = axis_whole(spec->indexer.head_size);
    block->tensors[SPARSE_KEYS] =
        list_in_layer(lister, (struct tensor_spec){.parts = {{"self_attn.indexer.wk", key}},
                                                   .columns = lister_hidden(lister)});
    block->tensors[SPARSE_KEY_SCALE] = list_norm_scale(lister, "self_attn.indexer.k_norm", key.size);
    block->tensors[SPARSE_KEY_BIAS] =
        list_bias(lister, (struct tensor_spec){.parts = {{"self_attn.indexer.k_norm", key}}});
    list_indexer(lister, &spec->indexer, spec->latent.query_rank, block->tensors + SPARSE_INDEXER);
}

static struct entry_specs entry_caches(const struct block_spec *block)
{
    const struct sparse_spec *spec = &block->sparse;
    struct entry_specs caches = {
        {[SPARSE_LATENTS].layout = {spec->latent.rank + spec->latent.rotated, .period = 1}}};
    if (spec->selection == SELECTION_OWN)
        caches.items[SPARSE_INDEX_KEYS].layout = (struct entry_layout){spec->indexer.head_size, .period = 1};
    return caches;
}

const struct block_kind block_kind_sparse = {
    .norm_before = NAME_NORM_BEFORE_ATTENTION,
    .norm_after = NAME_NORM_AFTER_ATTENTION,
    .work = work,
    .share = share,
    .list = list,
    .entry_caches = entry_caches,
};
