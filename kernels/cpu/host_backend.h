/* What the reference and the tuned back end share because both live in host memory: allocation, copies, and
 * steps that have finished by the time `submit` returns. */
#pragma once

#include "base/memory.h"
#include "kernels/adjustments.h"
#include "kernels/cpu/host_heads.h"
#include "kernels/cpu/host_latent.h"
#include "kernels/cpu/host_moves.h"
#include "kernels/cpu/host_sparse.h"
#include "kernels/cpu/host_vectors.h"
#include "kernels/cpu/kv_form.h"

struct mapping {
    char *start;
    size_t bytes;
};

struct mixture {
    struct expert_routing routing;
    const struct weight *router;
    const struct expert *experts;
};

/* One layer's page of a KV pool. Unless the pool is a view, the next page follows it in both arrays. */
struct host_page {
    char *bytes;
    size_t byte_count;
    kv_form *forms;
    size_t form_count;
};

/* What the shared code asks of each of the two back ends. */
struct host_hooks {
    /* Runs `function` on ranges of rows, perhaps in parallel. `width` says how many values a row touches. */
    void (*for_rows)(struct backend *backend, int32_t rows, size_t width,
                     void (*function)(void *job, struct range rows, int32_t thread), void *job);
    struct host_page (*find_page)(struct backend *backend, const struct kv_pool *pool, int32_t layer,
                                  int32_t page, bool will_write);
    /* `attention` over the pages that this shard has. If `part` is NULL, those are all. */
    void (*attend_to_pages)(struct backend *backend, const struct batch *batch,
                            const struct attention_kind *kind, const struct page_call *call,
                            const struct held_part *part);
    /* NULL, or allocates `sparse->scratch`. */
    bool (*prepare_sparse)(struct backend *backend, struct sparse *sparse);
    void (*rank_entries)(struct backend *backend, const struct ranking *ranking);
    void (*attend_to_entries)(struct backend *backend, const struct entry_call *call);
};

struct host_backend {
    struct backend base;
    const struct host_hooks *hooks;
    struct backend_options options;
    struct range vocabulary; /* this shard's */

    ARRAY(struct mapping) mappings;
    char *next;       /* in the newest mapping */
    size_t next_room; /* bytes after `next` */
    uint64_t budget;
    uint64_t allocated;

    double *grid_units;     /* [rows, hidden + max_lora_rank] under --deterministic; see kernels/exact.h */
    int32_t *last_sampled;  /* [slots] */
    tally_t *tallies;       /* [slots, this shard's vocabulary] */
    struct sample *samples; /* [draws] of the step that ran last */
    struct token_logprob *lists; /* [draws, the longest of that step] what those point to */
    int32_t sample_count;
};

void host_backend_init(struct host_backend *host, const struct backend_options *options);
/* Frees `backend` itself too. */
void host_backend_destroy(struct backend *backend);

/* Zeroed, aligned to a cache line, on huge pages where there are any, and not resident until touched. */
void *host_backend_allocate(struct backend *backend, size_t bytes);
/* The same for a small table that is seldom touched, and so is not counted. */
void *host_backend_reserve(struct backend *backend, size_t bytes);
uint64_t host_backend_memory_available(struct backend *backend);
void host_backend_copy(struct backend *backend, void *target, const void *source, size_t bytes);
bool host_backend_prepare(struct backend *backend, forward_function forward, void *model,
                          struct error *error);
void host_backend_submit(struct backend *backend, const struct batch *batch, forward_function forward,
                         void *model);
enum step_state host_backend_collect(struct backend *backend, bool wait, struct sample *samples,
                                     struct error *error);
void host_backend_send(struct backend *backend, const void *data, size_t bytes);
void host_backend_receive(struct backend *backend, void *data, size_t bytes);
void host_backend_embed_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                                 const float *table, int32_t first_id, float *partial);
void host_backend_add_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                               const float *table, int32_t first_id, float *partial);
void host_backend_sum_over_shards(struct backend *backend, int32_t rows, int32_t width, float *values);
void host_backend_embed_positions(struct backend *backend, const struct batch *batch, int32_t width,
                                  const float *table, float *residual);
struct mixture *host_backend_mixture_create(struct backend *backend, struct expert_routing routing,
                                            const struct weight *router, const struct expert *experts);
void host_backend_select_draw_rows(struct backend *backend, const struct batch *batch, int32_t width,
                                   const void *in, void *out);
void host_backend_normalize_and_store(struct backend *backend, const struct batch *batch,
                                      const struct attention_kind *kind, const struct head_layout *heads,
                                      const struct head_norms *norms, const float *rotations, void *qkv,
                                      struct kv_pool *pool, int32_t layer);

/* The entries of `struct ops` that the functions above fill. */
#define HOST_BACKEND_OPS                                                                                \
    .memory_available = host_backend_memory_available, .allocate = host_backend_allocate,               \
    .upload = host_backend_copy, .download = host_backend_copy, .prepare = host_backend_prepare,        \
    .submit = host_backend_submit, .collect = host_backend_collect, .send = host_backend_send,          \
    .receive = host_backend_receive, .mixture_create = host_backend_mixture_create,                     \
    .embed_positions = host_backend_embed_positions, .copy = host_backend_copy,                         \
    .embed_supplied = host_backend_embed_supplied, .select_draw_rows = host_backend_select_draw_rows,   \
    .normalize_and_store = host_backend_normalize_and_store, .add_supplied = host_backend_add_supplied, \
    .sum_over_shards = host_backend_sum_over_shards, HOST_HEAD_OPS, HOST_LATENT_OPS, HOST_SPARSE_OPS,   \
    HOST_MOVE_OPS, HOST_VECTOR_OPS

/* The id that one of `batch.tokens` stands for. */
static inline int32_t host_backend_token(const struct host_backend *host, int32_t token)
{
    return token < 0 ? host->last_sampled[BATCH_LAST_SAMPLED(token)] : token;
}

/* The row of `routing->token_experts` for one of `batch.tokens`, or NULL if there is no such table. */
static inline const float *host_backend_token_experts(const struct host_backend *host,
                                                      const struct expert_routing *routing,
                                                      const int32_t *tokens, size_t row)
{
    if (!routing->token_experts)
        return NULL;
    int32_t token = host_backend_token(host, tokens[row]);
    return routing->token_experts + (size_t)(token < routing->tabled_tokens ? token : 0) * routing->per_token;
}

/* The row of this shard's embedding table that holds `token`, or -1. */
int32_t host_backend_embedding_row(const struct host_backend *host, int32_t token);

/* Sums `grid_units` over the shards into `out`, as `weight_shape.exact_block` says. The `more` that follow
 * those are summed in place. */
void host_backend_sum_exactly(struct host_backend *host, size_t count, size_t more, float *out);

/* What a shard does in place of a `linear` whose whole weight is on another shard: out[count] = zeros, unless
 * sums are exact, when it takes its part in that product's sum. */
void host_backend_sum_nothing(struct host_backend *host, size_t count, float *out);

/* Copies pages within `layers` arrays of them, which lie `layer_bytes` apart. */
void host_backend_copy_pages(char *pages, size_t page_bytes, size_t layer_bytes, int32_t layers,
                             const struct page_copy *copies, int32_t count);

tally_t *host_backend_tallies(const struct host_backend *host, int32_t slot);
/* Gives each draw an empty sample, and counts the history of each that has one. */
void host_backend_start_samples(struct host_backend *host, const struct batch *batch);
/* Remembers the tokens in `host->samples`, for BATCH_LAST_SAMPLED and for penalties. */
void host_backend_keep_samples(struct host_backend *host, const struct batch *batch);

/* The most token ids that any shard has. */
int32_t host_backend_widest_vocabulary(const struct host_backend *host);

struct backend *reference_backend_create(const struct backend_options *options);
