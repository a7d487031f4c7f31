/* The tuned back end's state, and the operations that its files give one another. These files decide layouts
 * and share work among threads; the arithmetic is in kernels.h. */
#pragma once

#include <stdatomic.h>

#include "kernels/cpu/host_backend.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/pool.h"

struct tuned {
    struct host_backend host;
    struct kernel_set set;
    const struct cpu_kernels *kernels; /* the set's `floats` */
    struct pool *pool;
    int32_t threads;
    char *prepared_rows;   /* a product's input, where its kernel does not take float32 */
    float *reordered_rows; /* or where its weight has `sources` */
    int32_t prepared_width;
    size_t reordered_width;
    float *spare_rows; /* [threads, spare_width] */
    size_t spare_width;
    struct mixture_scratch *mixture;
    struct lora_scratch *lora;
    float *whole_heads; /* [threads] times `whole_head.scratch` */
    struct sample_scratch *sample;
    bool out_of_memory;
};

/* Block b is two panels, one in each half of `panels`, so a thread that walks the blocks reads two long
 * streams. They hold neighbouring outputs or, in a gated weight, the gate and the up projection of the same
 * outputs. */
struct weight {
    struct weight_shape shape;
    const struct matrix_kernel *kernel;
    int32_t blocks;
    size_t panel_bytes;
    size_t codes_offset; /* in a panel, past its headers */
    char *panels; /* [2, blocks]; or the plain rows, in `tuned_dtype_by_heads`, if it is `read_by_heads` */
    int32_t *sources; /* NULL unless `weight_reorder` was called */
    int32_t source_width;
};

/* Where an output lives: its panel, and its place across the panel. */
struct panel_column {
    char *panel;
    size_t place;
};

struct backend *tuned_backend_create(const struct backend_options *options, struct kernel_set set,
                                     struct error *error);

/* Scratch memory. A failure sets `out_of_memory`, to be checked once after all calls. */
void *tuned_allocate(struct tuned *tuned, size_t count, size_t size);

/* Runs `function` on ranges of rows: in parallel only where `width` values a row are worth waking threads
 * for. */
void tuned_for_rows(struct tuned *tuned, int32_t rows, size_t width,
                    void (*function)(void *job, struct range rows, int32_t thread), void *job);

/* A thread's room for one row: of the hidden size, or of any product's inputs. */
static inline float *tuned_spare_row(const struct tuned *tuned, int32_t thread)
{
    return tuned->spare_rows + thread * tuned->spare_width;
}

/* Those weights go through the kernels of adapters. */
static inline enum dtype tuned_dtype_by_heads(const struct tuned *tuned)
{
    return lora_dtype(tuned->host.options.compute.dtype, tuned->host.base.weight_dtype);
}

/* The last step of a gated weight's product. It spoils `gates` and `ups`. */
static inline void tuned_gate(const struct cpu_kernels *kernels, const struct weight_shape *shape, float *out,
                              float *gates, float *ups, size_t count)
{
    float limit = shape->gate_limit;
    for (size_t i = 0; limit > 0 && i < count; i++) {
        gates[i] = gates[i] > limit ? limit : gates[i];
        ups[i] = ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i];
    }
    kernels->gate(out, gates, ups, count, shape->activation);
}

/* weight.c */
struct panel_column tuned_find_column(const struct weight *weight, int32_t output);
/* `tuned_for_rows` over rows that are written to `outputs`. No two threads get one panel, since outputs may
 * share bytes there. */
void tuned_for_outputs(struct tuned *tuned, const struct weight *weight, struct range outputs,
                       void (*write_rows)(void *job, struct range rows, int32_t thread), void *job);
/* Writes the QUANTIZE_GROUP codes of one group, given a byte each, into an integer panel's words. */
void tuned_store_group_codes(const struct weight *weight, struct panel_column column, size_t group,
                             const uint8_t *codes);
struct weight *tuned_weight_create(struct backend *backend, struct weight_shape shape);
void tuned_weight_write(struct backend *backend, struct weight *weight, struct range rows, const void *source,
                        enum dtype source_dtype);
void tuned_embed(struct backend *backend, const struct batch *batch, const struct weight *table,
                 float *partial, float *residual);

/* coded_weight.c */
void tuned_weight_write_codes(struct backend *backend, struct weight *weight, struct range rows,
                              const struct weight_codes *codes);
void tuned_round_row_to_fp8(const struct weight *weight, int32_t output, const char *source,
                            enum dtype dtype);
bool tuned_weight_reorder(struct backend *backend, struct weight *weight, const int32_t *sources,
                          int32_t width);
/* The rows of `in` as the weight's columns want them. They last until the next call. */
const float *tuned_reorder_inputs(struct tuned *tuned, const struct weight *weight, int32_t rows,
                                  const float *in);

/* linear.c */
const struct matrix_kernel *tuned_matrix_kernel(const struct tuned *tuned, enum weight_format format);
const struct matrix_kernel *tuned_coded_kernel(const struct tuned *tuned, struct weight_shape shape);
/* Makes room for products with so many inputs. */
bool tuned_linear_reserve(struct tuned *tuned, int32_t inputs);
void tuned_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                  void *out, enum dtype out_dtype);
void tuned_gated_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                        void *out);
/* out[rows, outputs], also of a gated weight. An exact sum is left in `grid_units`, for the caller to finish.
 */
void tuned_multiply_ungated(struct tuned *tuned, int32_t rows, const float *in, const struct weight *weight,
                            float *out);

/* lora.c */
void tuned_lora_init(struct tuned *tuned);
void tuned_adapted_linear(struct backend *backend, int32_t rows, const void *in, const struct weight *weight,
                          const struct lora_site *site, const int32_t *slots, void *out,
                          enum dtype out_dtype);
void tuned_adapt_embedding(struct backend *backend, const struct batch *batch, const struct lora_site *site,
                           float *partial);

/* mixture.c */
void tuned_mixture_init(struct tuned *tuned);
void tuned_run_mixture(struct backend *backend, int32_t rows, const struct mixture *mixture,
                       struct mixture_rows matrices);

/* routing.c */
enum {
    NO_EXPERT = -1
};

/* Chooses one row's experts from its logits[experts], which it spoils, or takes those that are `listed` for
 * its token. `chosen` and `shares` are [per_token], and `scratch` is [2 * experts]. No expert is chosen
 * twice, so a place may have NO_EXPERT. */
void tuned_route(const struct tuned *tuned, const struct expert_routing *routing, const float *listed,
                 float *logits, float *scratch, int32_t *chosen, float *shares);

/* recurrence.c */
struct recurrence *tuned_recurrence_create(struct backend *backend, struct recurrence_shape shape);
void tuned_recur(struct backend *backend, const struct batch *batch, const struct recurrence *recurrence,
                 const struct recurrence_weights *weights, struct state_array states,
                 struct recurrence_rows rows);

/* heads.c */
void tuned_normalize_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                           const struct head_norms *norms);
void tuned_normalize_across_heads(struct backend *backend, int32_t rows, void *qkv,
                                  const struct head_layout *heads, int32_t query_heads,
                                  const struct head_norms *norms, float *squares);

/* rows.c */
void tuned_sum_and_normalize(struct backend *backend, int32_t rows, float *partial, float *residual,
                             const struct norm *norm, void *out);
void tuned_normalize_rows(struct backend *backend, int32_t rows, const void *in, const struct row_norm *norm,
                          void *out);
void tuned_gate_rows(struct backend *backend, int32_t rows, int32_t width, void *values, const void *gates,
                     int32_t gate_width);
void tuned_pointwise(struct backend *backend, int32_t rows, int32_t width, void *values, enum dtype dtype,
                     struct pointwise change);

/* kv_pool.c */
struct attention_kind {
    struct attention_shape shape;
    struct attention_scratch *scratch;
    struct team_attention *team; /* in place of `scratch` */
};

struct kv_pool {
    int32_t layers;
    int32_t padded_key; /* the sizes of a key and of a value, to HEAD_ALIGNMENT */
    int32_t padded_size;
    size_t head_bytes;  /* keys and values of one head in one page */
    size_t page_bytes;  /* from one page to the next */
    size_t layer_bytes; /* from one plane to the next */
    int32_t pages;
    int32_t plane_layers; /* whose pages lie side by side; above 1 only in a view */
    bool is_view;
    size_t own_bytes; /* of one layer in a page */
    char *heads;      /* [layers / plane_layers, pages, plane_layers, KV heads] */
    /* Of a float16 or FP8 pool; see kv_form.h. A layer's forms are not touched while all of them are plain.
     */
    kv_form *forms; /* [layers, pages, KV heads, HEAD_FORMS] */
    size_t page_forms;
    size_t layer_forms;
    atomic_bool *has_forms; /* [layers] whether any has ever been other than plain */
};

static inline char *tuned_kv_layer(const struct kv_pool *pool, int32_t layer)
{
    return pool->heads + layer / pool->plane_layers * pool->layer_bytes +
           layer % pool->plane_layers * pool->own_bytes;
}

size_t tuned_kv_page_bytes(struct backend *backend, const struct head_layout *heads);
struct kv_pool *tuned_kv_pool_create(struct backend *backend, const struct head_layout *heads, int32_t layers,
                                     int32_t pages);
struct kv_pool *tuned_kv_pool_view(struct backend *backend, const struct kv_pool *pool,
                                   const struct head_layout *heads);
struct host_page tuned_find_page(struct backend *backend, const struct kv_pool *pool, int32_t layer,
                                 int32_t page, bool will_write);
size_t tuned_kv_pool_packed_bytes(struct backend *backend, const struct kv_pool *pool);
void tuned_kv_pool_move(struct backend *backend, struct kv_pool *pool, const struct page_move *moves,
                        int32_t count, enum move_direction direction);
void tuned_kv_pool_copy(struct backend *backend, struct kv_pool *pool, const struct page_copy *copies,
                        int32_t count);
void tuned_rope_and_store(struct backend *backend, const struct batch *batch,
                          const struct attention_kind *kind, const float *rotations, void *qkv,
                          struct kv_pool *pool, int32_t layer);

/* attention.c */
struct span_results tuned_allocate_results(struct tuned *tuned, size_t queries, size_t padded_size);
struct attention_kind *tuned_attention_kind_create(struct backend *backend, struct attention_shape shape);
void tuned_attention(struct backend *backend, const struct batch *batch, const struct attention_kind *kind,
                     const void *qkv, const struct kv_pool *pool, int32_t layer, struct attention_rule rule,
                     void *out);
void tuned_attend_to_pages(struct backend *backend, const struct batch *batch,
                           const struct attention_kind *kind, const struct page_call *call,
                           const struct held_part *part);

/* head_products.c */
void tuned_multiply_by_heads(struct backend *backend, int32_t rows, const struct head_product *product,
                             struct head_rows in, struct head_rows out);

/* entries.c */
void tuned_change_heads(struct backend *backend, const struct batch *batch, int32_t heads,
                        const struct head_change *change, struct head_rows in, struct head_rows out);
void tuned_store_entries(struct backend *backend, const struct batch *batch, const struct head_change *change,
                         struct head_rows in, const struct entry_cache *cache);
void tuned_compress_entries(struct backend *backend, const struct batch *batch,
                            const struct compressor *compressor);

/* sparse.c */
bool tuned_prepare_sparse(struct backend *backend, struct sparse *sparse);
void tuned_rank_entries(struct backend *backend, const struct ranking *ranking);
void tuned_attend_to_entries(struct backend *backend, const struct entry_call *call);

/* streams.c */
void tuned_sum_and_mix(struct backend *backend, int32_t rows, float *partial, float *streams, float *weights,
                       const struct stream_mixing *mixing, const struct norm *norm, void *out);

/* whole_attention.c */
void tuned_whole_attention_init(struct tuned *tuned);
void tuned_whole_attention(struct backend *backend, const struct batch *batch, const void *qkv,
                           const struct head_layout *heads, float scale, void *out);

/* sample.c */
void tuned_sample_init(struct tuned *tuned);
void tuned_sample(struct backend *backend, const struct batch *batch, const float *logits);
