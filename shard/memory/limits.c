#include "shard/memory/limits.h"

#include "shard/models/model.h"

enum {
    /* Enough rows to reach the arithmetic's peak, and few enough that streams keep moving during a long
     * prompt. */
    CPU_MAX_ROWS = 512,
    GPU_MAX_ROWS = 8192,
    CELL_ROWS = 32, /* the rows in a cell of the row store, unless all tiles have one size */
    /* Decoding streams wait while the tower runs. A tile takes a CPU seconds, and a GPU milliseconds. */
    CPU_TILES_PER_STEP = 1,
    GPU_TILES_PER_STEP = 8,
    /* With more rows than this, a step is bound by arithmetic on any device, and proposals do not pay. */
    MOST_VERIFIED_DRAWS = 256,
    USUAL_DRAWS_PER_SEQUENCE = 4,
};

int32_t limits_context(const struct link_setup *setup)
{
    return setup->options.max_context ? setup->options.max_context : setup->model.max_context;
}

struct cache_groups limits_cache_groups(const struct link_setup *setup)
{
    struct cache_groups groups =
        cache_groups_of(&setup->model, &setup->options.layout, limits_context(setup));
    const struct model_config *drafter = &setup->drafter.model;
    if (drafter->drafter.window)
        cache_groups_add_drafter(&groups, &setup->model, &setup->options.layout, drafter,
                                 compute_kv_dtype(&setup->options.compute, DTYPE_FLOAT16));
    else if (drafter->drafter.kind)
        groups.items[0].tables = MAX(groups.items[0].tables, 1);
    return groups;
}

struct cache_groups limits_drafter_groups(const struct link_setup *setup)
{
    struct cache_groups groups = cache_groups_plain();
    groups.team_shards = limits_cache_groups(setup).team_shards;
    return groups;
}

struct model_slice *limits_drafter_slice(const struct link_setup *setup, int32_t shard,
                                         struct model_config *config)
{
    const struct layout *all = &setup->options.layout;
    int32_t first = (all->stages - 1) * all->tensor_shards;
    if (!setup->drafter.model.drafter.kind || shard < first)
        return NULL;
    struct layout stage = layout_of_last_stage(all, &setup->model);
    *config = setup->drafter.model;
    /* Teams divide the table that the drafter uses, and a window cannot be divided. */
    for (int32_t i = 0; stage.team_shards > 1 && i < config->stack.block_count; i++) {
        if (config->stack.blocks[i].type == BLOCK_ATTENTION) {
            config->stack.blocks[i].attention.window = 0;
            config->stack.blocks[i].attention.window_form = WINDOW_SLIDES;
        }
    }
    return model_slice_create(config, &stage, shard - first);
}

int32_t limits_step_rows(const struct engine_options *engine, bool on_gpu)
{
    return engine->max_rows ? engine->max_rows
                            : MAX(on_gpu ? GPU_MAX_ROWS : CPU_MAX_ROWS, engine->max_sequences);
}

int32_t limits_step_draws(const struct link_setup *setup)
{
    int32_t sequences = setup->options.max_sequences;
    if (!setup->options.speculates || ending_of(&setup->model).kind != ENDING_SAMPLE)
        return sequences;
    return MAX(sequences,
               MIN(sequences * USUAL_DRAWS_PER_SEQUENCE + SAMPLING_MAX_PROPOSALS + 1, MOST_VERIFIED_DRAWS));
}

struct store_shape limits_store(const struct link_setup *setup, bool on_gpu)
{
    const struct tower_config *tower = &setup->model.tower;
    int32_t rows =
        setup->options.supplied_rows + (tower->kind ? MAX(setup->options.image_rows, tower->most_rows) : 0);
    int32_t cell_rows = tower->tile_side ? tower->most_rows : CELL_ROWS;
    return (struct store_shape){.cells = DIVIDE_UP(rows, cell_rows),
                                .cell_rows = cell_rows,
                                .tiles_per_step = on_gpu ? GPU_TILES_PER_STEP : CPU_TILES_PER_STEP};
}

struct backend_options limits_of_backend(const struct link_setup *setup, const struct model_slice *slice,
                                         const struct model_slice *drafter, int32_t stage,
                                         enum dtype checkpoint_dtype)
{
    const struct engine_options *engine = &setup->options;
    struct backend_options options = {
        .compute = engine->compute,
        .checkpoint_dtype = checkpoint_dtype,
        .quantized = engine->quantization != WEIGHT_FLOAT || slice->config->quantization.method,
        .max_slots = engine->max_sequences,
        .max_draws = limits_step_draws(setup),
        .max_context = limits_context(setup),
        .vocabulary = partition_vocabularies(slice->config, &engine->layout, stage),
        .max_lora_rank = engine->max_loras ? engine->max_lora_rank : 0,
    };
    struct cache_groups groups = limits_cache_groups(setup);
    options.team_shards = groups.team_shards;
    groups.team_shards = 0; /* a batch's tables have a place for the pages of other members too */
    if (cache_groups_tables(&groups) > 1) {
        options.page_tables = cache_groups_tables(&groups);
        options.max_run_pages =
            (int32_t)MIN(cache_groups_most_pages(&groups, options.max_context, 1), INT32_MAX);
    }
    if (drafter) {
        options.quantized |=
            setup->drafter.quantization != WEIGHT_FLOAT || drafter->config->quantization.method;
        model_raise_limits(drafter, &options);
    }
    model_raise_limits(slice, &options);
    return options;
}

void limits_size_steps(const struct engine_options *engine, bool on_gpu, struct backend_options *options)
{
    options->max_rows = MAX(limits_step_rows(engine, on_gpu), options->max_rows);
    options->max_vectors = MIN(options->max_vectors, options->max_rows);
}

struct buffer_limits limits_of_buffers(const struct link_setup *setup, const struct backend_options *options)
{
    const struct tower_config *tower = &setup->model.tower;
    int32_t groups = tower->kind ? MIN(tower->most_rows, options->max_rows / tower_group_patches(tower)) : 0;
    return (struct buffer_limits){{[ROW_PER_TOKEN] = options->max_rows,
                                   [ROW_PER_SLOT] = options->max_slots,
                                   [ROW_PER_DRAW] = backend_most_draws(options),
                                   [ROW_PER_VECTOR] = options->max_vectors,
                                   [ROW_PER_SUPPLIED] = store_shape_rows(limits_store(setup, false)),
                                   [ROW_PER_PATCH] = tower_most_patches(tower),
                                   [ROW_PER_BAND_PATCH] = groups * tower_group_patches(tower),
                                   [ROW_ONCE] = 1}};
}
