#include "model/blocks/kind.h"
#include "model/lister.h"

/* The two products that start from a low rank count by the share that it has of a usual hidden size. */
#define USUAL_HIDDEN_SIZE 7168.0

struct latent_shape latent_shape_of(const struct latent_spec *spec, const struct block_share *share)
{
    return (struct latent_shape){share ? share->heads.queries.count : spec->heads,
                                 spec->query_rank,
                                 spec->rank,
                                 spec->rotated,
                                 spec->unrotated,
                                 spec->value_size,
                                 spec->pairs == PAIRS_ADJACENT,
                                 share ? share->team : (struct team){0}};
}

static double work(const struct block_spec *block)
{
    const struct latent_spec *spec = &block->latent;
    double query_inputs = spec->query_rank ? spec->query_rank / USUAL_HIDDEN_SIZE : 1;
    return spec->query_rank + spec->rank + spec->rotated +
           spec->heads *
               ((spec->unrotated + spec->rotated) * query_inputs +
                (spec->unrotated + spec->value_size) * (spec->rank / USUAL_HIDDEN_SIZE) + spec->value_size);
}

static struct block_share share(const struct block_spec *block, const struct stage_place *place)
{
    struct latent_shape whole = latent_shape_of(&block->latent, NULL);
    struct block_share own = {.heads = latent_cached_heads(&whole),
                              .team = partition_team(partition_heads, whole.heads, 1, place)};
    own.heads.queries = partition_heads(whole.heads, place);
    return own;
}

void list_latent(struct lister *lister, const struct latent_spec *spec, struct block_slice *block)
{
    struct range own = block->share->heads.queries;
    struct tensor_axis hidden = lister_hidden(lister);
    struct tensor_axis query_rank = axis_whole(spec->query_rank);
    struct tensor_axis queries = axis_in_heads(spec->heads, own, spec->unrotated + spec->rotated);
    struct tensor_axis results = axis_in_heads(spec->heads, own, spec->value_size);
    struct tensor_part cached = {"self_attn.kv_a_proj_with_mqa",
                                 .rows = axis_whole(spec->rank + spec->rotated)};
    tensor_id *tensors = block->tensors;

    if (spec->query_rank) {
        tensors[LATENT_COMPRESSION] = list_projection(
            lister,
            (struct tensor_spec){.parts = {{"self_attn.q_a_proj", query_rank}, cached}, .columns = hidden});
        tensors[LATENT_QUERY_NORM] = list_norm_scale(lister, "self_attn.q_a_layernorm", spec->query_rank);
        tensors[LATENT_QUERIES] = list_projection(
            lister, (struct tensor_spec){.parts = {{"self_attn.q_b_proj", queries}}, .columns = query_rank});
    } else {
        tensors[LATENT_COMPRESSION] =
            list_projection(lister, (struct tensor_spec){.parts = {cached}, .columns = hidden});
        tensors[LATENT_QUERIES] = list_projection(
            lister, (struct tensor_spec){.parts = {{NAME_QUERY, queries}}, .columns = hidden});
    }
    tensors[LATENT_NORM] = list_norm_scale(lister, "self_attn.kv_a_layernorm", spec->rank);
    tensors[LATENT_EXPANSION] = list_in_layer(
        lister,
        (struct tensor_spec){.parts = {{"self_attn.kv_b_proj",
                                        axis_in_heads(spec->heads, own, spec->unrotated + spec->value_size)}},
                             .columns = axis_whole(spec->rank),
                             .precision = PRECISION_FLOAT,
                             .read_by_heads = true});
    tensors[LATENT_OUTPUT] = list_projection(
        lister, (struct tensor_spec){.parts = {{NAME_ATTENTION_OUTPUT, hidden}}, .columns = results});

    list_scratch(lister, 0, MAX(spec->query_rank + cached.rows.size, queries.own.count));
    list_scratch(lister, 1, MAX(spec->query_rank, results.own.count));
    block->rotary = list_rotary(lister, 0, spec->rotated);
}

static void list(struct lister *lister, struct block_slice *block)
{
    list_latent(lister, &block->spec->latent, block);
}

static struct cache_spec cache(const struct block_spec *block, const struct block_share *own)
{
    struct latent_shape shape = latent_shape_of(&block->latent, own);
    return (struct cache_spec){CACHE_FULL, .heads = latent_cached_heads(&shape)};
}

const struct block_kind block_kind_latent = {
    .norm_before = NAME_NORM_BEFORE_ATTENTION,
    .norm_after = NAME_NORM_AFTER_ATTENTION,
    .work = work,
    .share = share,
    .list = list,
    .cache = cache,
};
