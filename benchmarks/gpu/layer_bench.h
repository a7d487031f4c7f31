/* Shared by layer_times.c, which times and checks the operations of hybrid and sparse models, and
 * layer_work.c and sparse_work.c, which make their inputs and call them. */
#pragma once

#include "benchmarks/gpu/kernel_bench.h"
#include "kernels/cuda/plugin.h"

enum {
    INPUT_PERIOD = 384, /* the rows of every input repeat after so many */
};

struct layer_side;

struct layer_work {
    void (*prepare)(struct layer_side *side);
    void (*enqueue)(const struct layer_side *side, const struct batch *batch, int32_t layer);
    /* The reference computes so many rows of the last run: its last, or its first if rows build on each
     * other. */
    int32_t checked_rows;
    bool builds_up;
    bool is_exact; /* its results are whole numbers */
    /* NULL, or makes the results from what `enqueue` has left in a cache. It is not timed. */
    void (*read_back)(const struct layer_side *side, const struct batch *batch, int32_t layer);
};

extern const struct layer_work work_recurrence, work_mixture, work_attention, work_latent,
    work_whole_attention, work_gate_rows, work_normalize_rows, work_add_supplied, work_across_heads,
    work_scale_queries, work_rotate_heads, work_copy;
extern const struct layer_work work_selection, work_sparse_attention, work_compression, work_change_heads,
    work_head_product, work_streams;

/* `runs` sequences, each with `rows` new tokens that end at `context`. */
struct layer_step {
    int32_t runs, rows, context;
};

/* Each work reads only some of the sizes. */
struct layer_case {
    const char *name;
    const struct layer_work *work;
    const struct layer_step *steps; /* up to one without runs */
    struct recurrence_shape recurrence;
    struct attention_shape attention;
    struct latent_shape latent_attention;
    struct head_product product;   /* without its weight */
    struct expert_routing routing; /* its vectors only show which it has */
    int32_t held_experts;
    int32_t hidden;
    int32_t latent; /* the experts' inputs */
    int32_t window;
    struct sparse_shape sparse;
    bool fp8_kv;
};

/* One case at one step's size, on the GPU or on the reference. */
struct layer_side {
    struct layer_case tried;
    struct layer_step step;
    struct backend *backend;
    bool is_reference;
    int32_t first_row; /* the GPU's row that this side's first stands for */
    int32_t repeats;   /* of a timed step */
    uint64_t arrays;   /* so far */

    /* `prepare` sets these. */
    int32_t layers;           /* copies of what is read, which together do not fit in L2 */
    int32_t checked_calls;    /* before the results are compared */
    double bytes, operations; /* the fewest that one call needs */
    void *out;
    enum dtype out_dtype;
    int32_t out_width;

    void *in, *other;
    float *floats, *scales;
    struct recurrence *recurrence;
    struct recurrence_weights weights;
    struct state_array states;
    struct mixture *mixture;
    struct attention_kind *kind;
    struct kv_pool *pool;
    struct latent *latent;
    struct latent_layer latent_layer;
    struct sparse *sparse;
    struct sparse_layer sparse_layer; /* its caches have those of all `layers` one after another */
    struct compressor compressor;
    struct stream_mixing mixing;
};

/* layer_inputs.c */

void *layer_allocated(void *pointer);
/* Eighths from -1 to 1, times `scale`, which every type holds exactly. The caller frees them. */
void *layer_seeded(uint64_t key, size_t first, size_t period, size_t count, enum dtype dtype, float scale);
void *layer_rows_from(struct layer_side *side, int32_t first_row, size_t rows, size_t width, enum dtype dtype,
                      float scale);
int32_t layer_step_rows(const struct layer_side *side);
void *layer_matrix(struct layer_side *side, int32_t width, enum dtype dtype);
void *layer_activations(struct layer_side *side, int32_t width);
float *layer_vector(struct layer_side *side, int64_t count, float scale);
void layer_make_output(struct layer_side *side, int32_t width, enum dtype dtype);
int32_t layer_copies_for(const struct layer_side *side, double bytes);
void layer_make_weights(struct layer_side *side, struct weight_shape shape, int32_t count,
                        struct weight **weights);

/* layer_times.c */

/* Runs one step and waits for it. Run i has state slot i, and the pages from `first_page` on. */
void layer_run_step(const struct layer_side *side, struct layer_step step, int32_t first_page,
                    forward_function forward, void *context);

void layer_report_all(const struct cuda_plugin *plugin, bool is_tiny);
