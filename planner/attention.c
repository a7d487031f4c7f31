#include "planner/attention.h"

#include "kernels/cuda/latent_scratch.h"
#include "shard/layers/block.h"

/* An entry's number and its rank. */
#define CANDIDATE_BYTES 8

struct costing {
    struct step_shape step;
    double element_bytes; /* in the KV cache */
    bool expands;         /* latent attention makes each head's keys and values */
    bool gathers_pages;   /* a team exchanges its cache, and not its queries */
    struct attention_cost cost;
};

/* `head_floats` are those of a query and of its result, and `cached_bytes` all that the step's rows read. */
static void add_exchange(struct costing *costing, const struct team *team, double head_floats,
                         double cached_bytes)
{
    if (!team_divides(team))
        return;
    double all = costing->gathers_pages
                     ? cached_bytes
                     : costing->step.rows * team_all_heads(team).count * head_floats * sizeof(float);
    costing->cost.bytes_sent += all * (team->size - 1) / team->size;
    costing->cost.exchanges += costing->gathers_pages ? 1 : 2;
}

/* A team divides the bytes. It leaves the arithmetic as it is: more heads, over fewer keys. */
static void add_dense(struct costing *costing, const struct block_spec *block,
                      const struct block_share *share, struct cache_spec cache)
{
    struct step_shape step = costing->step;
    const struct head_layout *heads = &cache.heads;
    double cached = heads->head_size + head_value_size(heads);
    double width = cached;
    if (block->type == BLOCK_LATENT)
        width = block->latent.rotated + (costing->expands ? block->latent.unrotated + block->latent.value_size
                                                          : 2 * block->latent.rank);
    double seen = cache.window > 0 ? MIN(cache.window / step.keys_per_row, 1) : 1;
    double bytes = step.keys_read * seen * heads->kv.count * cached * costing->element_bytes;
    costing->cost.bytes_read += bytes / (costing->gathers_pages ? 1 : MAX(share->team.size, 1));
    costing->cost.operations += 2 * heads->queries.count * width * step.rows * step.keys_per_row;
    add_exchange(costing, &share->team, width, bytes);
}

static void add_sparse(struct costing *costing, struct sparse_shape shape, bool selects)
{
    struct step_shape step = costing->step;
    double members = MAX(shape.team.size, 1);
    double entries = shape.period > 0 ? step.keys_per_row / shape.period : 0;
    double attended = MIN(shape.window, step.keys_per_row) +
                      (shape.most_selected > 0 ? MIN(entries, shape.most_selected) : entries);
    double bytes = MIN(step.rows * attended, step.keys_read) * shape.size * costing->element_bytes;
    costing->cost.bytes_read += bytes / (costing->gathers_pages ? 1 : members);
    costing->cost.operations += 2.0 * shape.heads * (shape.size + shape.value_size) * step.rows * attended;
    add_exchange(costing, &shape.team, shape.size + shape.value_size, bytes);
    if (!selects || entries <= shape.most_selected)
        return;
    costing->cost.bytes_read +=
        step.keys_read / shape.period * shape.index_size * costing->element_bytes / members;
    costing->cost.operations += 2.0 * shape.index_heads * shape.index_size * step.rows * entries / members;
    costing->cost.bytes_sent += step.rows * shape.most_selected * CANDIDATE_BYTES * (members - 1);
    costing->cost.exchanges += members > 1;
}

struct attention_cost attention_cost_of(const struct question *question, const struct footprint *footprint,
                                        struct step_shape step)
{
    const struct model_config *model = &question->setup.model;
    const struct compute_settings *compute = &question->setup.options.compute;
    const struct partition *partition = &footprint->partition;
    bool on_gpu = question->hardware.on_gpu;
    bool has_long_runs =
        on_gpu && !compute->deterministic && step.rows / step.runs >= CUDA_LEAST_EXPANDED_ROWS;
    struct costing costing = {step, (double)dtype_size(footprint->kv_dtype), has_long_runs,
                              .gathers_pages = on_gpu ? has_long_runs : compute->deterministic};
    for (int32_t layer = partition->layers.first; layer < partition->layers.first + partition->layers.count;
         layer++) {
        int32_t index = model->stack.layers[layer].blocks[0];
        const struct block_spec *block = &model->stack.blocks[index];
        const struct block_runner *runner = block_runner_of(block);
        struct cache_spec cache = layer_cache(model, partition, layer);
        if (runner->sparse_shape)
            add_sparse(&costing, runner->sparse_shape(block, &partition->blocks[index]),
                       block->type == BLOCK_SPARSE ? block->sparse.selection == SELECTION_OWN
                                                   : block->compressed.indexer.most_selected > 0);
        else if (cache.kind == CACHE_FULL || cache.kind == CACHE_WINDOW)
            add_dense(&costing, block, &partition->blocks[index], cache);
    }
    return costing.cost;
}
