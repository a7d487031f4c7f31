/* Creates the tuned back end, and shares rows among its threads. */
#include "kernels/cpu/tuned.h"

#include <stdio.h>

/* Handing an item to another thread costs about as much as touching this many values. */
#define VALUES_PER_ITEM 4096

void *tuned_allocate(struct tuned *tuned, size_t count, size_t size)
{
    void *block = host_backend_allocate(&tuned->host.base, count * size);
    tuned->out_of_memory |= !block;
    return block;
}

struct row_job {
    void (*function)(void *job, struct range rows, int32_t thread);
    void *job;
    int32_t rows;
    int32_t items;
};

static void run_rows(void *argument, int32_t item, int32_t thread)
{
    const struct row_job *job = argument;
    job->function(job->job, range_split(job->rows, job->items, item), thread);
}

void tuned_for_rows(struct tuned *tuned, int32_t rows, size_t width,
                    void (*function)(void *job, struct range rows, int32_t thread), void *job)
{
    size_t worthwhile = MAX(rows * width / VALUES_PER_ITEM, (size_t)1);
    struct row_job shared = {function, job, rows,
                             (int32_t)MIN(worthwhile, (size_t)MIN(rows, tuned->threads))};
    pool_run(tuned->pool, shared.items, run_rows, &shared);
}

static void destroy(struct backend *backend)
{
    struct tuned *tuned = (struct tuned *)backend;
    if (tuned->pool)
        pool_destroy(tuned->pool);
    host_backend_destroy(backend);
}

static void for_rows(struct backend *backend, int32_t rows, size_t width,
                     void (*function)(void *job, struct range rows, int32_t thread), void *job)
{
    tuned_for_rows((struct tuned *)backend, rows, width, function, job);
}

static const struct host_hooks hooks = {.for_rows = for_rows,
                                        .find_page = tuned_find_page,
                                        .attend_to_pages = tuned_attend_to_pages,
                                        .prepare_sparse = tuned_prepare_sparse,
                                        .rank_entries = tuned_rank_entries,
                                        .attend_to_entries = tuned_attend_to_entries};

static const struct ops tuned_ops = {
    HOST_BACKEND_OPS,
    .destroy = destroy,
    .weight_create = tuned_weight_create,
    .weight_write = tuned_weight_write,
    .weight_write_codes = tuned_weight_write_codes,
    .weight_reorder = tuned_weight_reorder,
    .attention_kind_create = tuned_attention_kind_create,
    .kv_page_bytes = tuned_kv_page_bytes,
    .kv_pool_create = tuned_kv_pool_create,
    .kv_pool_view = tuned_kv_pool_view,
    .kv_pool_copy = tuned_kv_pool_copy,
    .kv_pool_packed_bytes = tuned_kv_pool_packed_bytes,
    .kv_pool_move = tuned_kv_pool_move,
    .embed = tuned_embed,
    .sum_and_normalize = tuned_sum_and_normalize,
    .linear = tuned_linear,
    .gated_linear = tuned_gated_linear,
    .adapted_linear = tuned_adapted_linear,
    .adapt_embedding = tuned_adapt_embedding,
    .run_mixture = tuned_run_mixture,
    .normalize_rows = tuned_normalize_rows,
    .gate_rows = tuned_gate_rows,
    .normalize_across_heads = tuned_normalize_across_heads,
    .recurrence_create = tuned_recurrence_create,
    .recur = tuned_recur,
    .pointwise = tuned_pointwise,
    .normalize_heads = tuned_normalize_heads,
    .rope_and_store = tuned_rope_and_store,
    .attention = tuned_attention,
    .change_heads = tuned_change_heads,
    .multiply_by_heads = tuned_multiply_by_heads,
    .store_entries = tuned_store_entries,
    .compress_entries = tuned_compress_entries,
    .sum_and_mix = tuned_sum_and_mix,
    .whole_attention = tuned_whole_attention,
    .sample = tuned_sample,
};

struct backend *tuned_backend_create(const struct backend_options *options, struct kernel_set set,
                                     struct error *error)
{
    struct tuned *tuned = memory_new(1, sizeof *tuned);
    struct backend *backend = &tuned->host.base;
    tuned->set = set;
    tuned->kernels = set.floats;
    tuned->threads = options->threads;
    tuned->pool = pool_create(options->threads, error);
    host_backend_init(&tuned->host, options);
    backend->ops = &tuned_ops;
    tuned->host.hooks = &hooks;
    snprintf(backend->description, sizeof backend->description, "%s", set.name);
    backend->takes_integer_weights = set.integers;

    tuned_linear_reserve(tuned, options->max_linear_inputs);
    tuned->spare_width = (size_t)ROUND_UP(MAX(options->max_hidden_size, options->max_linear_inputs) + 1, 16);
    tuned->spare_rows = tuned_allocate(tuned, tuned->threads * tuned->spare_width, sizeof(float));
    tuned_lora_init(tuned);
    tuned_mixture_init(tuned);
    tuned_whole_attention_init(tuned);
    tuned_sample_init(tuned);
    if (tuned->out_of_memory)
        error_format(error, "too little memory for a step's scratch space; free some, or lower "
                            "--max-num-seqs or --max-num-batched-tokens");
    if (!tuned->pool || tuned->out_of_memory) {
        destroy(backend);
        return NULL;
    }
    return backend;
}
