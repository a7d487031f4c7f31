/* A mixture of experts as a few launches, and their scratch. The router's product is the project's own kernel
 * too: cuBLASLt's algorithms are chosen by timing, so shards could disagree about a near tie. */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

enum {
    MOST_PAIRS_FOR_SMALL_TILES = 24, /* of an expert, on average */
    LARGEST_SLAB = 256 << 20,        /* bytes */
};

void cuda_mixture_start(struct cuda_backend *cuda)
{
    const struct backend_options *options = &cuda->options;
    struct mixture_limits most = options->mixtures;
    if (most.experts == 0)
        return;
    size_t pairs = (size_t)options->max_rows * (size_t)most.per_token;
    cuda->router_logits = cuda_buffer(cuda, SCRATCH_ROUTER_LOGITS);
    cuda->routed =
        (struct routing_arguments){.chosen = cuda_scratch(cuda, pairs, sizeof(int32_t)),
                                   .shares = cuda_scratch(cuda, pairs, sizeof(float)),
                                   .order = cuda_scratch(cuda, pairs, sizeof(int32_t)),
                                   .tiles = cuda_scratch(cuda, pairs / SMALL_TILE_ROWS + (size_t)most.experts,
                                                         sizeof(struct expert_tile))};
    cuda->expert_gated = cuda_buffer(cuda, SCRATCH_EXPERT_GATED);
    cuda->expert_outputs = cuda_buffer(cuda, SCRATCH_EXPERT_OUTPUTS);
}

void cuda_mixture_stop(struct cuda_backend *cuda)
{
    for (size_t i = 0; i < cuda->mixtures.count; i++)
        free(cuda->mixtures.items[i]);
    free(cuda->mixtures.items);
}

/* cudaMalloc hands out multiples of 2 MiB, and a shard's part of an expert may be smaller than that. So the
 * weights of a layer's experts share a few allocations. A shard may have only some of `shape.experts`, so the
 * last slab may stay partly empty, which is why none is very large. */
void *cuda_allocate_expert(struct cuda_backend *cuda, struct weight_shape shape, size_t bytes)
{
    struct expert_slab *slab = &cuda->slabs[shape.gated ? 0 : shape.outputs > shape.inputs ? 1 : 2];
    bytes = ROUND_UP(MAX(bytes, 1), 256);
    if (slab->room < bytes) {
        size_t count = (size_t)shape.experts;
        while (count % 2 == 0 && count * bytes > LARGEST_SLAB)
            count /= 2;
        size_t room = count * bytes;
        char *block = cuda_allocate(&cuda->base, room);
        if (!block)
            return NULL;
        *slab = (struct expert_slab){block, room};
    }
    slab->room -= bytes;
    slab->next += bytes;
    return slab->next - bytes;
}

/* An expert that another shard has gets the weight of this shard's first. No tile names it. */
static struct weight *weight_of(const struct mixture *mixture, const struct expert *experts, size_t number,
                                bool is_first)
{
    const struct expert *expert = experts[number].down ? &experts[number] : &experts[mixture->held.first];
    return is_first ? expert->gate_up : expert->down;
}

/* Those of the first product, or of the second. False when the device is full. */
static bool list_weights(struct cuda_backend *cuda, struct mixture *mixture, const struct expert *experts,
                         bool is_first)
{
    size_t count = (size_t)mixture->routing.experts;
    struct device_weight *on_device = cuda_allocate(&cuda->base, count * sizeof *on_device);
    if (!on_device)
        return false;
    struct expert_weights *all = is_first ? &mixture->gate_up : &mixture->down;
    const struct weight *example = weight_of(mixture, experts, 0, is_first);
    *all = (struct expert_weights){on_device, .shape = example->matrix.shape};
    all->shape.inputs = weight_input_width(example);
    struct device_weight *table = memory_new(count, sizeof *table);
    bool reorders = false;
    int32_t widest = 0;
    for (size_t i = 0; i < count; i++) {
        struct weight *weight = weight_of(mixture, experts, i, is_first);
        weight->mixture = mixture;
        table[i] = weight->matrix;
        all->formats |= 1U << table[i].shape.format;
        reorders |= table[i].sources != NULL;
        widest = MAX(widest, table[i].shape.inputs);
    }
    cuda_upload(&cuda->base, on_device, table, count * sizeof *table);
    free(table);
    all->reordered_width = reorders ? ROUND_UP(widest, QUANTIZE_GROUP) : 0;
    size_t pairs = (size_t)cuda->options.max_rows * (size_t)mixture->routing.per_token;
    return cuda_grow(cuda, &cuda->reordered,
                     pairs * (size_t)all->reordered_width * dtype_size(cuda->base.activation_dtype));
}

struct mixture *cuda_mixture_create(struct backend *backend, struct expert_routing routing,
                                    const struct weight *router, const struct expert *experts)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct mixture_limits most = cuda->options.mixtures;
    struct mixture_limits own = mixture_limits_with(most, routing);
    CHECK(own.experts == most.experts && own.per_token == most.per_token && own.width == most.width);
    struct mixture *mixture = memory_new(1, sizeof *mixture);
    *mixture = (struct mixture){routing, .router = router->matrix};
    ARRAY_PUSH(&cuda->mixtures, mixture);
    for (int32_t i = routing.experts - 1; i >= 0; i--)
        if (experts[i].down)
            mixture->held = (struct range){i, mixture->held.count + 1};
    bool ok = mixture->held.count == 0 ||
              (list_weights(cuda, mixture, experts, true) && list_weights(cuda, mixture, experts, false));
    return ok ? mixture : NULL;
}

/* Returns the number of splits. */
static int32_t multiply(struct cuda_backend *cuda, struct product_arguments product, int32_t busy_tiles)
{
    if (cuda_may_use(cuda, VARIANT_EXPERT_PRODUCT) && pipelined_linear_takes(&product)) {
        product.splits = cuda_product_splits(cuda, &product, busy_tiles);
        CUDA_TRY(cuda, launch_pipelined_linear(&product, cuda_queue(cuda)));
    } else {
        CUDA_TRY(cuda, launch_plain_experts(&product, cuda_queue(cuda)));
    }
    return product.splits;
}

static int32_t choose_tile_pairs(const struct mixture *mixture, int32_t pairs)
{
    if (pairs <= mixture->routing.experts * MOST_PAIRS_FOR_SMALL_TILES)
        return SMALL_TILE_ROWS;
    bool all_float = (mixture->gate_up.formats | mixture->down.formats) == 1U << WEIGHT_FLOAT;
    return all_float ? LARGE_FLOAT_TILE_ROWS : LARGE_TILE_ROWS;
}

static void route(struct cuda_backend *cuda, int32_t rows, const void *in, const struct mixture *mixture)
{
    struct product_arguments product = cuda_product_of(cuda, &mixture->router, rows, SMALL_TILE_ROWS);
    product.in = in;
    product.out = cuda->router_logits;
    product.out_dtype = DTYPE_FLOAT32;
    product.leaves_splits = cuda->routed.fuses = cuda_may_use(cuda, VARIANT_FUSION);
    int32_t splits = multiply(cuda, product, product.tile_count);
    cuda->routed.splits = product.leaves_splits ? splits : 1;
    cuda->routed.logits = cuda->routed.splits > 1 ? cuda->split_sums : cuda->router_logits;
    cuda->routed.routing = mixture->routing;
    cuda->routed.held = mixture->held;
    cuda->routed.rows = rows;
    cuda->routed.tile_pairs = choose_tile_pairs(mixture, rows * mixture->routing.per_token);
    CUDA_TRY(cuda, launch_routing(&cuda->routed, cuda_queue(cuda)));
}

/* Each pair that `route` has made, by its expert. */
static void multiply_pairs(struct cuda_backend *cuda, const struct expert_weights *weights, const void *in,
                           int32_t pairs_per_input, void *out)
{
    const struct routing_arguments *routed = &cuda->routed;
    enum dtype dtype = cuda->base.activation_dtype;
    int32_t pairs = routed->rows * routed->routing.per_token;
    struct product_arguments product = {.weight = {.shape = weights->shape, .dtype = dtype},
                                        .experts = weights->table,
                                        .tiles = routed->tiles,
                                        .order = routed->order,
                                        .in = in,
                                        .out = out,
                                        .split_sums = cuda->split_sums,
                                        .out_dtype = dtype,
                                        .formats = weights->formats,
                                        .activates = weights->shape.gated,
                                        .rows = pairs,
                                        .rows_per_input = pairs_per_input,
                                        .in_stride = weights->shape.inputs,
                                        .tile_rows = routed->tile_pairs,
                                        .tile_count =
                                            expert_most_tiles(pairs, routed->held.count, routed->tile_pairs)};
    if (weights->reordered_width > 0 && pipelined_linear_takes(&product) &&
        cuda_may_use(cuda, VARIANT_EXPERT_PRODUCT)) {
        struct gather_arguments gather = {
            weights->table,        routed->chosen,          in, cuda->reordered.data, pairs, pairs_per_input,
            weights->shape.inputs, weights->reordered_width};
        CUDA_TRY(cuda, launch_gather(&gather, cuda_queue(cuda)));
        product.in = gather.out;
        product.in_stride = gather.out_width;
        product.rows_per_input = 1;
    }
    int32_t expected = (int32_t)DIVIDE_UP((int64_t)pairs * routed->held.count, routed->routing.experts);
    multiply(cuda, product, MAX(MIN(expected, routed->held.count), expected / routed->tile_pairs));
}

static struct pair_arguments pass_over_pairs(const struct cuda_backend *cuda, const void *in, void *out,
                                             int32_t width)
{
    const struct routing_arguments *routed = &cuda->routed;
    return (struct pair_arguments){.in = in,
                                   .out = out,
                                   .chosen = routed->chosen,
                                   .shares = routed->shares,
                                   .routing = routed->routing,
                                   .held = routed->held,
                                   .dtype = cuda->base.activation_dtype,
                                   .rows = routed->rows,
                                   .width = width};
}

/* Leaves the outputs of this shard's experts in `expert_outputs`, which until then may hold their inputs. */
static void run_experts(struct cuda_backend *cuda, const struct mixture *mixture, const void *in,
                        int32_t width)
{
    const struct expert_routing *routing = &mixture->routing;
    if (routing->scales_input) {
        struct pair_arguments sharing = pass_over_pairs(cuda, in, cuda->expert_outputs, width);
        CUDA_TRY(cuda, launch_share_inputs(&sharing, cuda_queue(cuda)));
        in = sharing.out;
    }
    multiply_pairs(cuda, &mixture->gate_up, in, routing->scales_input ? 1 : routing->per_token,
                   cuda->expert_gated);
    char *activated = cuda->expert_gated;
    if (routing->function.form == EXPERT_CLAMPED_PAIRS)
        activated += 2 * (size_t)cuda->routed.rows * (size_t)routing->per_token * (size_t)routing->width *
                     dtype_size(cuda->base.activation_dtype);
    if (routing->function.form != EXPERT_GATED) {
        struct pair_arguments activation =
            pass_over_pairs(cuda, cuda->expert_gated, activated, routing->width);
        CUDA_TRY(cuda, launch_activate_experts(&activation, cuda_queue(cuda)));
    }
    multiply_pairs(cuda, &mixture->down, activated, 1, cuda->expert_outputs);
}

void cuda_run_mixture(struct backend *backend, int32_t rows, const struct mixture *mixture,
                      struct mixture_rows matrices)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(rows <= cuda->options.max_rows && matrices.width <= backend_expert_outputs(&cuda->options));
    cuda->routed.tokens = matrices.tokens;
    cuda->routed.last_sampled = cuda->last_sampled;
    route(cuda, rows, matrices.router_in, mixture);
    if (mixture->held.count > 0)
        run_experts(cuda, mixture, matrices.in, matrices.width);
    struct pair_arguments combine = pass_over_pairs(cuda, cuda->expert_outputs, matrices.out, matrices.width);
    combine.out_dtype = matrices.out_dtype;
    combine.adds = matrices.adds;
    CUDA_TRY(cuda, launch_combine(&combine, cuda_queue(cuda)));
}
