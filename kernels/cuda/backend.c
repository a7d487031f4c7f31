/* Makes and ends the CUDA back end: takes this shard's GPU, starts each part, and fills in the table. */
#include "kernels/cuda/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/check_kernels.h"

/* Work that a failure left on the stream may never finish, and freeing its memory would wait for it. */
static void destroy(struct backend *backend)
{
    struct cuda_backend *cuda = cuda_of(backend);
    cuda_await_moves(backend);
    cuda_wait_for_stream(cuda);
    /* Aborting one communicator could wait behind another's work, so all are left to the process's end. */
    if (cuda->failed && cuda->nccl && (cuda->pipeline || (cuda->team && cuda->team != cuda->nccl)))
        return;
    cuda_graphs_stop(cuda); /* NCCL waits for the graphs that refer to it */
    cuda_steps_stop(cuda);
    cuda_exchange_stop(cuda);
    cuda_linear_stop(cuda);
    cuda_mixture_stop(cuda);
    cuda_recurrence_stop(cuda);
    cuda_sparse_stop(cuda);
    cuda_sampling_stop(cuda);
    cuda_moves_stop(cuda);
    cuda_memory_stop(cuda);
    cudaEvent_t events[] = {cuda->idle, cuda->timer_start, cuda->timer_stop};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        if (events[i])
            cudaEventDestroy(events[i]);
    }
    for (size_t i = 0; i < CUDA_MARKS && cuda->marks[i]; i++)
        cudaEventDestroy(cuda->marks[i]);
    if (cuda->stream)
        cudaStreamDestroy(cuda->stream);
    free((void *)cuda->options.vocabulary);
    free(cuda);
}

static const struct ops cuda_ops = {
    .destroy = destroy,
    .memory_available = cuda_memory_available,
    .allocate = cuda_allocate,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .weight_create = cuda_weight_create,
    .weight_write = cuda_weight_write,
    .mixture_create = cuda_mixture_create,
    .weight_write_codes = cuda_weight_write_codes,
    .weight_reorder = cuda_weight_reorder,
    .attention_kind_create = cuda_attention_kind_create,
    .sparse_create = cuda_sparse_create,
    .latent_create = cuda_latent_create,
    .recurrence_create = cuda_recurrence_create,
    .kv_page_bytes = cuda_kv_page_bytes,
    .kv_pool_create = cuda_kv_pool_create,
    .kv_pool_view = cuda_kv_pool_view,
    .kv_pool_copy = cuda_kv_pool_copy,
    .allocate_host = cuda_allocate_host,
    .kv_pool_packed_bytes = cuda_kv_pool_packed_bytes,
    .kv_pool_move = cuda_kv_pool_move,
    .move = cuda_move,
    .await_moves = cuda_await_moves,
    .mark_moves = cuda_mark_moves,
    .moves_have_ended = cuda_moves_have_ended,
    .check = cuda_run_start_check,
    .prepare = cuda_prepare,
    .record = cuda_record,
    .submit = cuda_submit,
    .collect = cuda_collect,
    .send = cuda_send,
    .receive = cuda_receive,
    .embed = cuda_embed,
    .embed_supplied = cuda_embed_supplied,
    .add_supplied = cuda_add_supplied,
    .embed_positions = cuda_embed_positions,
    .sum_and_normalize = cuda_sum_and_normalize,
    .sum_and_mix = cuda_sum_and_mix,
    .sum_over_shards = cuda_sum_over_shards,
    .normalize_rows = cuda_normalize_rows,
    .linear = cuda_linear,
    .gated_linear = cuda_gated_linear,
    .adapted_linear = cuda_adapted_linear,
    .adapt_embedding = cuda_adapt_embedding,
    .run_mixture = cuda_run_mixture,
    .gate_rows = cuda_gate_rows,
    .pointwise = cuda_pointwise,
    .normalize_heads = cuda_normalize_heads,
    .normalize_across_heads = cuda_normalize_across_heads,
    .scale_queries = cuda_scale_queries,
    .rope_rotations = cuda_rope_rotations,
    .rope_rotations_by_axis = cuda_rope_rotations_by_axis,
    .rotate_heads = cuda_rotate_heads,
    .rope_and_store = cuda_rope_and_store,
    .normalize_and_store = cuda_normalize_and_store,
    .attention = cuda_attention,
    .latent_store = cuda_latent_store,
    .latent_attention = cuda_latent_attention,
    .change_heads = cuda_change_heads,
    .multiply_by_heads = cuda_multiply_by_heads,
    .store_entries = cuda_store_entries,
    .compress_entries = cuda_compress_entries,
    .select_entries = cuda_select_entries,
    .sparse_attention = cuda_sparse_attention,
    .whole_attention = cuda_whole_attention,
    .recur = cuda_recur,
    .add_rows = cuda_add_rows,
    .pool = cuda_pool,
    .return_vectors = cuda_return_vectors,
    .move_rows = cuda_move_rows,
    .select_draw_rows = cuda_select_draw_rows,
    .sample = cuda_sample,
};

static void take_device(struct cuda_backend *cuda)
{
    struct error reason;
    int32_t count = cuda_count_devices(&reason);
    if (count == 0) {
        cuda_fail(cuda, "%s", reason.message);
        return;
    }
    int device = cuda->options.collectives->seat % count;
    snprintf(cuda->base.device, sizeof cuda->base.device, "cuda:%d", device);
    CUDA_TRY(cuda, cudaSetDevice(device));
    CUDA_TRY(cuda, cudaGetDeviceProperties(&cuda->properties, device));
    snprintf(cuda->base.description, sizeof cuda->base.description, "%.95s", cuda->properties.name);
    cuda->can_overlap = !cuda->failed && kernels_can_overlap();
    CUDA_TRY(cuda, cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking));
    CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->idle, cudaEventDisableTiming));
    CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->timer_start, cudaEventDefault));
    CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->timer_stop, cudaEventDefault));
    for (size_t i = 0; i < CUDA_MARKS; i++)
        CUDA_TRY(cuda, cudaEventCreateWithFlags(&cuda->marks[i], cudaEventDisableTiming));
}

static bool start(struct cuda_backend *cuda)
{
    take_device(cuda);
    if (!cuda_shards_agree(cuda))
        return false;
    cuda_find_sharers(cuda);
    cuda_memory_start(cuda);
    cuda_linear_start(cuda);
    cuda_lora_start(cuda);
    cuda_mixture_start(cuda);
    cuda->largest_gather = cuda_sampling_start(cuda);
    cuda_steps_start(cuda);
    if (!cuda_shards_agree(cuda))
        return false;
    cuda_exchange_start(cuda);
    cuda_wait_for_stream(cuda);
    cuda_settle_variants(cuda);
    return cuda_shards_agree(cuda);
}

/* Completes `cuda`, which it frees on failure. */
static struct backend *create(struct cuda_backend *cuda, const struct backend_options *options,
                              struct error *error)
{
    enum dtype dtype = cuda_dtype(options);
    cuda->base = (struct backend){.ops = &cuda_ops,
                                  .device = "cuda",
                                  .takes_integer_weights = true,
                                  .max_steps = CUDA_STEPS_IN_FLIGHT,
                                  .weight_dtype = dtype,
                                  .activation_dtype = dtype,
                                  .kv_dtype = cuda_kv_dtype(options)};
    cuda->options = *options;
    cuda->options.vocabulary =
        memory_duplicate(options->vocabulary, (size_t)options->collectives->count, sizeof(struct range));
    if (start(cuda))
        return &cuda->base;
    *error = cuda->failure;
    destroy(&cuda->base);
    return NULL;
}

struct backend *cuda_create(const struct backend_options *options, struct error *error)
{
    return create(memory_new(1, sizeof(struct cuda_backend)), options, error);
}

struct backend *cuda_create_for_check(const struct backend_options *options, unsigned replaced,
                                      struct error *error)
{
    struct cuda_backend *cuda = memory_new(1, sizeof *cuda);
    cuda->replaced = cuda->settled = replaced;
    return create(cuda, options, error);
}
