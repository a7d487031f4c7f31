#include "shard/memory/footprint.h"

#include <stdlib.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/host_backend.h"
#include "kernels/cuda/latent_scratch.h"
#include "kernels/cuda/recurrence_scratch.h"
#include "kernels/cuda/sparse_scratch.h"
#include "model/entry_pages.h"
#include "shard/adapters/layout.h"
#include "shard/layers/block.h"
#include "shard/load/shapes.h"
#include "shard/memory/kv_cache.h"
#include "shard/memory/limits.h"

/* The slices on a shard: of the served model, and perhaps of a drafter. */
struct residents {
    int32_t count;
    struct {
        const struct model_slice *slice;
        struct cache_groups groups;
    } items[2];
};

/* Creates the CPU back end without weights, and asks it how much it has allocated. */
static bool ask_cpu(const struct residents *residents, struct backend_options options,
                    struct footprint *footprint, enum dtype *activation_dtype, struct error *error)
{
    struct collectives alone = collectives_alone();
    options.collectives = &alone;
    options.threads = 1;
    options.vocabulary = &footprint->partition.vocabulary;
    struct backend *backend = cpu_backend_create(&options, CPU_KERNELS_AUTO, error);
    if (!backend)
        return false;
    bool ok = true;
    for (int32_t i = 0; ok && i < residents->count; i++) {
        struct model model = model_create(residents->items[i].slice, backend);
        ok = model_create_shared(&model);
        if (!model.slice->config->drafter.window)
            footprint->units.page_bytes += kv_cache_page_bytes(&residents->items[i].groups, &model);
        model_free(&model);
    }
    *activation_dtype = backend->activation_dtype;
    footprint->weight_dtype = backend->weight_dtype;
    footprint->kv_dtype = backend->kv_dtype;
    footprint->scratch_bytes = ((struct host_backend *)backend)->allocated;
    backend->ops->destroy(backend);
    return ok || FAIL(error, "too little memory for attention's scratch space; free some, or lower "
                             "--max-num-seqs or --max-num-batched-tokens");
}

static size_t gpu_page_bytes(void *options, const struct head_layout *heads)
{
    return cuda_page_bytes(options, heads);
}

/* Blocks of attention with the same heads and team share one `attention_kind`. */
static bool shares_earlier_kind(const struct stack_spec *stack, const struct block_share *shares,
                                int32_t index)
{
    for (int32_t i = 0; i < index; i++)
        if (stack->blocks[i].type == BLOCK_ATTENTION && shares[i].team.size == shares[index].team.size &&
            attention_same_heads(&stack->blocks[i].attention, &stack->blocks[index].attention))
            return true;
    return false;
}

/* What `block_runner.create_shared` takes for the spec at `index`. */
static uint64_t gpu_block_bytes(const struct backend_options *options, const struct stack_spec *stack,
                                const struct block_share *shares, int32_t index)
{
    const struct block_spec *block = &stack->blocks[index];
    const struct block_share *share = &shares[index];
    if (block->type == BLOCK_ATTENTION && team_divides(&share->team) &&
        !shares_earlier_kind(stack, shares, index))
        return cuda_team_bytes(options, cuda_attention_team(options, share->heads, &share->team));
    if (block->type == BLOCK_RECURRENT)
        return cuda_recurrence_bytes(options, recurrent_shape_of(&block->recurrent, share->groups.count));
    if (block->type == BLOCK_LATENT) {
        struct latent_shape shape = latent_shape_of(&block->latent, share);
        return cuda_latent_bytes(options, &shape);
    }
    if (block->type == BLOCK_COMPRESSED || index == stack_find_block(stack, BLOCK_SPARSE)) {
        struct sparse_shape shape = block_runner_of(block)->sparse_shape(block, share);
        return cuda_sparse_bytes(options, &shape);
    }
    return 0;
}

static void add_on_gpu(const struct model_slice *slice, const struct cache_groups *groups,
                       struct backend_options *options, struct footprint *footprint)
{
    const struct stack_spec *stack = &slice->config->stack;
    for (int32_t i = 0; i < stack->block_count; i++)
        footprint->scratch_bytes += gpu_block_bytes(options, stack, slice->partition.blocks, i);
    if (slice->config->drafter.window) /* it uses its target's pages, and its scratch for streams */
        return;
    if (stack->streams.count > 0)
        footprint->scratch_bytes += cuda_stream_sum_bytes(options, stack->streams.count, stack->hidden_size);
    struct page_sizer sizer = {gpu_page_bytes, options};
    footprint->units.page_bytes +=
        cache_pools_of(slice->config, &slice->partition, groups, sizer, NULL).page_bytes +
        entry_pages_of(slice->config, slice->partition.layers, groups, footprint->kv_dtype, NULL).bytes +
        kv_cache_feature_bytes(slice, cuda_dtype(options));
}

/* There may be no GPU to ask, so the CUDA back end states its sizes in a header. */
static void ask_gpu(const struct residents *residents, struct backend_options *options, int32_t shards,
                    int32_t rank, struct footprint *footprint, enum dtype *activation_dtype)
{
    *activation_dtype = footprint->weight_dtype = cuda_dtype(options);
    footprint->kv_dtype = compute_kv_dtype(&options->compute, cuda_dtype(options));
    footprint->scratch_bytes = cuda_scratch_total(options, shards, rank);
    for (int32_t i = 0; i < residents->count; i++)
        add_on_gpu(residents->items[i].slice, &residents->items[i].groups, options, footprint);
}

static void add_to_total(struct weight_total *total, const struct tensor_spec *spec, uint64_t bytes)
{
    total->bytes += bytes;
    total->values += (uint64_t)tensor_own_rows(spec) * spec->columns.own.count;
}

static void add_weights(const struct model_slice *slice, enum weight_format format,
                        struct footprint *footprint)
{
    const struct ending_slice *ending = &slice->ending;
    bool tied = slice->tensors.items[ending->output_head].source == SOURCE_EMBEDDING;
    FOR_EACH_TENSOR (spec, slice) {
        uint64_t bytes = tensor_bytes(spec, slice->config, footprint->weight_dtype, format);
        footprint->weight_bytes += bytes;
        if (spec->scope == SCOPE_EXPERT)
            add_to_total(&footprint->experts[spec->block], spec, bytes);
        else if (spec->scope == SCOPE_LAYER && spec->owner == OWNER_TEXT_MODEL)
            add_to_total(&footprint->layers, spec, bytes);
        else if (tensor_id_of(slice, spec) == (tied ? slice->embedding.tokens : ending->output_head))
            add_to_total(&footprint->output_head, spec, bytes);
    }
}

bool footprint_of(const struct link_setup *setup, enum dtype checkpoint_dtype, bool on_gpu, int32_t shard,
                  struct footprint *footprint, struct error *error)
{
    const struct engine_options *engine = &setup->options;
    int32_t shards = engine->layout.tensor_shards;
    struct model_slice *slice = model_slice_create(&setup->model, &engine->layout, shard);
    struct model_config drafter_config;
    struct model_slice *drafter = limits_drafter_slice(setup, shard, &drafter_config);
    struct backend_options options =
        limits_of_backend(setup, slice, drafter, shard / shards, checkpoint_dtype);
    limits_size_steps(engine, on_gpu, &options);
    *footprint = (struct footprint){.partition = slice->partition, .groups = limits_cache_groups(setup)};
    struct residents residents = {1, {{slice, footprint->groups}}};
    if (drafter) {
        residents.items[residents.count].slice = drafter;
        residents.items[residents.count++].groups = limits_drafter_groups(setup);
    }

    enum dtype activation_dtype = DTYPE_AUTO;
    if (on_gpu)
        ask_gpu(&residents, &options, shards, shard % shards, footprint, &activation_dtype);
    bool ok = on_gpu || ask_cpu(&residents, options, footprint, &activation_dtype, error);
    if (ok) {
        footprint->units =
            pool_size_units(setup, &slice->partition, &footprint->groups, footprint->units.page_bytes);
        struct buffer_limits limits = limits_of_buffers(setup, &options);
        footprint->scratch_bytes += buffer_list_bytes(&slice->buffers, &limits, activation_dtype);
        footprint->weight_bytes = adapter_layout_bytes(slice, engine, footprint->weight_dtype);
        add_weights(slice, (enum weight_format)engine->quantization, footprint);
        limits = limits_of_drafter_buffers(limits);
        if (drafter) {
            footprint->scratch_bytes += buffer_list_bytes(&drafter->buffers, &limits, activation_dtype);
            footprint->weight_bytes += slice_weight_bytes(drafter, footprint->weight_dtype,
                                                          (enum weight_format)setup->drafter.quantization);
        }
    }
    model_slice_free(drafter);
    free((void *)options.vocabulary);
    model_slice_free(slice);
    return ok;
}
