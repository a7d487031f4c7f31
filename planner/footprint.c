#include "planner/footprint.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/host_backend.h"
#include "shard/adapters/layout.h"
#include "shard/load/load.h"
#include "shard/serve/device.h"
#include "shard/serve/supply.h"

/* A back end that only adds up what it is asked for. */
struct tally {
    struct backend base;
    uint64_t bytes;
};

static void *count_allocation(struct backend *backend, size_t bytes)
{
    ((struct tally *)backend)->bytes += bytes;
    return backend;
}

static void skip_upload(struct backend *backend, void *device, const void *host, size_t bytes)
{
    (void)backend, (void)device, (void)host, (void)bytes;
}

/* A real back end's scratch for it is counted with that back end's own. */
static struct attention_kind *skip_attention(struct backend *backend, struct attention_shape shape)
{
    (void)shape;
    return (struct attention_kind *)backend;
}

static struct tally tally_create(enum dtype activation_dtype)
{
    static const struct ops counting = {
        .allocate = count_allocation, .upload = skip_upload, .attention_kind_create = skip_attention};
    return (struct tally){.base = {.ops = &counting, .activation_dtype = activation_dtype}};
}

static void add_tower(struct tower *tower, enum dtype activation_dtype, struct footprint *footprint)
{
    struct tally tally = tally_create(activation_dtype);
    tower_allocate_scratch(tower, &tally.base);
    footprint->scratch_bytes += tally.bytes;
    footprint->weight_bytes += load_weight_bytes(&tower->encoder.config, &tower->encoder.partition,
                                                 footprint->weight_dtype, WEIGHT_FLOAT);
    tower_free(tower);
}

static uint64_t model_scratch(const struct link_setup *setup, const struct partition *partition,
                              const struct backend_options *options, enum dtype activation_dtype)
{
    struct tally tally = tally_create(activation_dtype);
    struct decoder model = {.backend = &tally.base,
                            .config = setup->model,
                            .partition = *partition,
                            .supplied_rows = store_shape_rows(supply_store_shape(setup, false))};
    decoder_allocate_scratch(&model, options->max_rows, options->max_slots);
    return tally.bytes;
}

static bool ask_cpu(const struct link_setup *setup, const struct backend_options *options,
                    struct footprint *footprint, struct error *error)
{
    struct backend *backend = cpu_backend_create(options, CPU_KERNELS_AUTO, error);
    if (!backend)
        return false;
    footprint->weight_dtype = backend->weight_dtype;
    footprint->page_bytes = backend->ops->kv_page_bytes(backend, &footprint->partition.heads);
    bool ok =
        setup->model.encoder || backend->ops->attention_kind_create(
                                    backend, decoder_attention_shape(&setup->model, &footprint->partition));
    footprint->scratch_bytes =
        ((struct host_backend *)backend)->allocated +
        model_scratch(setup, &footprint->partition, options, backend->activation_dtype);
    backend->ops->destroy(backend);
    return ok || FAIL(error, "too little memory for attention's scratch space; free some, or lower "
                             "--max-num-seqs or --max-num-batched-tokens");
}

/* There may be no GPU to ask, so these are the CUDA back end's large buffers over again. A test holds the two
 * together. */
static void reckon_gpu(const struct link_setup *setup, const struct backend_options *options,
                       struct footprint *footprint)
{
    enum dtype dtype =
        options->compute.dtype == DTYPE_AUTO ? options->checkpoint_dtype : options->compute.dtype;
    int32_t shards = setup->options.layout.tensor_shards;
    uint64_t rows = (uint64_t)options->max_rows;
    uint64_t slots = (uint64_t)options->max_slots;
    uint64_t gate_and_up = rows * options->max_linear_outputs * dtype_size(dtype);
    uint64_t sums = rows * options->max_hidden_size * sizeof(float) *
                    ((shards > 1) + (shards > 2 && options->compute.deterministic));
    uint64_t sampling = slots * (setup->model.vocabulary_size * sizeof(float) +
                                 footprint->partition.vocabulary.count * sizeof(uint16_t));
    uint64_t experts = rows * options->mixtures.per_token *
                       (options->mixtures.width + options->max_hidden_size) * dtype_size(dtype);
    uint64_t lows = rows * LORA_MAX_PARTS * options->max_lora_rank * sizeof(float);
    uint64_t page_tables = slots * DIVIDE_UP(options->max_context, KV_PAGE_TOKENS) * sizeof(int32_t);

    footprint->weight_dtype = dtype;
    footprint->page_bytes = dtype_size(compute_kv_dtype(&options->compute, dtype)) * 2 * KV_PAGE_TOKENS *
                            footprint->partition.heads.kv.count * footprint->partition.heads.head_size;
    footprint->scratch_bytes = gate_and_up + sums + sampling + experts + lows + page_tables +
                               model_scratch(setup, &footprint->partition, options, dtype);
}

bool footprint_of(const struct link_setup *setup, enum dtype checkpoint_dtype, bool on_gpu, int32_t shard,
                  struct footprint *footprint, struct error *error)
{
    const struct engine_options *engine = &setup->options;
    enum weight_format format = (enum weight_format)engine->quantization;
    *footprint = (struct footprint){.partition = partition_model(&setup->model, &engine->layout, shard)};
    struct collectives alone = collectives_alone();
    struct backend_options options = {
        .collectives = &alone,
        .compute = engine->compute,
        .checkpoint_dtype = checkpoint_dtype,
        .quantized = format != WEIGHT_FLOAT || setup->model.quantization.method != QUANTIZATION_NONE,
        .threads = 1,
        .max_slots = engine->max_sequences,
        .max_context = engine->max_context ? engine->max_context : setup->model.max_context,
        .max_lora_rank = engine->max_loras ? engine->max_lora_rank : 0,
        .vocabulary = &footprint->partition.vocabulary,
    };
    struct tower tower = tower_create(&setup->model, &engine->layout, shard);
    decoder_describe(&setup->model, &footprint->partition, &options);
    tower_describe(&tower, &options);
    device_size_steps(engine, on_gpu, &options);
    if (on_gpu)
        reckon_gpu(setup, &options, footprint);
    else if (!ask_cpu(setup, &options, footprint, error))
        return false;
    footprint->page_bytes *= setup->model.encoder ? 0 : (uint64_t)footprint->partition.layers.count;
    footprint->weight_bytes =
        load_weight_bytes(&setup->model, &footprint->partition, footprint->weight_dtype, format) +
        adapter_layout_bytes(&setup->model, &footprint->partition, engine, footprint->weight_dtype);
    if (tower.is_here)
        add_tower(&tower, on_gpu ? footprint->weight_dtype : DTYPE_FLOAT32, footprint);
    return true;
}
