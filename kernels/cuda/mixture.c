/* A mixture of experts as six launches, and their scratch. The router's product is the project's own kernel
 * too: cuBLASLt's algorithms are chosen by timing, so shards could disagree about a near tie. */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

void cuda_mixture_start(struct cuda_backend *cuda)
{
    const struct backend_options *options = &cuda->options;
    struct mixture_limits most = options->mixtures;
    if (most.experts == 0)
        return;
    size_t pairs = (size_t)options->max_rows * (size_t)most.per_token;
    cuda->router_logits = cuda_buffer(cuda, SCRATCH_ROUTER_LOGITS);
    cuda->routed = (struct routing_arguments){
        .logits = cuda->router_logits,
        .chosen = cuda_scratch(cuda, pairs, sizeof(int32_t)),
        .shares = cuda_scratch(cuda, pairs, sizeof(float)),
        .order = cuda_scratch(cuda, pairs, sizeof(int32_t)),
        .tiles =
            cuda_scratch(cuda, pairs / EXPERT_SMALL_TILE + (size_t)most.experts, sizeof(struct expert_tile))};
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
 * weights of a layer's experts share two allocations. */
void *cuda_allocate_expert(struct cuda_backend *cuda, struct weight_shape shape, size_t bytes)
{
    struct expert_slab *slab = &cuda->slabs[shape.gated];
    bytes = ROUND_UP(MAX(bytes, 1), 256);
    if (slab->room < bytes) {
        size_t room = bytes * (size_t)shape.experts;
        char *block = cuda_allocate(&cuda->base, room);
        if (!block)
            return NULL;
        *slab = (struct expert_slab){block, room};
    }
    slab->room -= bytes;
    slab->next += bytes;
    return slab->next - bytes;
}

static struct weight_shape shape_by_inputs(const struct weight *weight)
{
    struct weight_shape shape = weight->matrix.shape;
    shape.inputs = weight_input_width(weight);
    return shape;
}

struct mixture *cuda_mixture_create(struct backend *backend, struct expert_routing routing,
                                    const struct weight *router, const struct expert *experts)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct mixture_limits most = cuda->options.mixtures;
    CHECK(routing.experts <= most.experts && routing.per_token <= most.per_token &&
          routing.width <= most.width);
    size_t count = (size_t)routing.experts;
    size_t bytes = (2 * count + 1) * sizeof(struct device_weight);
    struct device_weight *on_device = cuda_allocate(backend, bytes);
    if (!on_device)
        return NULL;
    struct device_weight *table = memory_new(bytes, 1);
    for (size_t i = 0; i < count; i++) {
        table[i] = experts[i].gate_up->matrix;
        table[count + i] = experts[i].down->matrix;
    }
    table[2 * count] = router->matrix;
    cuda_upload(backend, on_device, table, bytes);

    struct mixture *mixture = memory_new(1, sizeof *mixture);
    *mixture = (struct mixture){routing, on_device, shape_by_inputs(experts->gate_up),
                                shape_by_inputs(experts->down), router->matrix.shape};
    for (size_t i = 0; i < count; i++)
        experts[i].gate_up->mixture = experts[i].down->mixture = mixture;
    ARRAY_PUSH(&cuda->mixtures, mixture);
    free(table);
    return mixture;
}

static void route(struct cuda_backend *cuda, int32_t rows, const void *in, const struct mixture *mixture)
{
    struct expert_linear_arguments product = {.weights =
                                                  mixture->table + 2 * (size_t)mixture->routing.experts,
                                              .in = in,
                                              .out = cuda->router_logits,
                                              .shape = mixture->router,
                                              .dtype = cuda->base.activation_dtype,
                                              .out_dtype = DTYPE_FLOAT32,
                                              .pairs = rows,
                                              .pairs_per_input = 1,
                                              .tile_pairs = EXPERT_SMALL_TILE,
                                              .tile_count = DIVIDE_UP(rows, EXPERT_SMALL_TILE),
                                              .plain = !cuda_may_use(cuda, VARIANT_EXPERT_PRODUCT)};
    CUDA_TRY(cuda, launch_expert_linear(&product, cuda->stream));
    cuda->routed.routing = mixture->routing;
    cuda->routed.rows = rows;
    CUDA_TRY(cuda, launch_routing(&cuda->routed, cuda->stream));
}

void cuda_mix_experts(struct backend *backend, int32_t rows, const void *in, const struct mixture *mixture,
                      float *out)
{
    struct cuda_backend *cuda = cuda_of(backend);
    struct expert_routing routing = mixture->routing;
    CHECK(rows <= cuda->options.max_rows);
    route(cuda, rows, in, mixture);

    struct expert_linear_arguments product = {.weights = mixture->table,
                                              .tiles = cuda->routed.tiles,
                                              .order = cuda->routed.order,
                                              .in = in,
                                              .out = cuda->expert_gated,
                                              .shape = mixture->gate_up,
                                              .dtype = backend->activation_dtype,
                                              .out_dtype = backend->activation_dtype,
                                              .activation = mixture->gate_up.activation,
                                              .pairs = rows * routing.per_token,
                                              .pairs_per_input = routing.per_token,
                                              .tile_pairs = expert_tile_pairs(rows, routing),
                                              .tile_count = expert_most_tiles(rows, routing),
                                              .plain = !cuda_may_use(cuda, VARIANT_EXPERT_PRODUCT)};
    CUDA_TRY(cuda, launch_expert_linear(&product, cuda->stream));
    product.weights += routing.experts;
    product.in = cuda->expert_gated;
    product.out = cuda->expert_outputs;
    product.shape = mixture->down;
    product.pairs_per_input = 1;
    CUDA_TRY(cuda, launch_expert_linear(&product, cuda->stream));

    struct combine_arguments combine = {.outputs = cuda->expert_outputs,
                                        .shares = cuda->routed.shares,
                                        .out = out,
                                        .dtype = backend->activation_dtype,
                                        .rows = rows,
                                        .per_token = routing.per_token,
                                        .hidden = mixture->router.inputs};
    CUDA_TRY(cuda, launch_combine(&combine, cuda->stream));
}
