/* Runs one case on the back end under test and on the scalar reference, from the same seeded inputs, and
 * compares. */
#pragma once

#include "tests/unit/unit.h"

#include "base/memory.h"
#include "kernels/ops.h"

struct subject {
    const char *name;
    struct backend *(*create)(const struct subject *subject, const struct backend_options *options,
                              struct error *error);
    const void *detail;
};

/* The back end that the tests are running against. */
extern const struct subject *rig_subject;

struct precision {
    enum dtype dtype; /* --dtype */
    enum dtype checkpoint_dtype;
};

extern const struct precision rig_precisions[4];

/* Sizes that a case leaves at zero get small defaults. */
struct rig_shape {
    struct precision precision;
    int32_t hidden_size;
    int32_t max_rows;
    int32_t max_context;
    int32_t page_tables;
    int32_t max_linear_inputs;
    int32_t max_linear_outputs;
    struct head_layout heads;
    enum activation activation; /* of gated weights and of `pointwise` */
    float gate_limit;           /* of gated weights */
    struct expert_routing routing;
    struct range vocabulary;
    struct whole_run_limits whole_runs;
    int32_t vector_width; /* above 0 for a forward-only task */
    int32_t max_lora_rank;
    bool has_states;
    bool has_coordinates;
    bool quantized;
    bool fp8_kv;
    bool deterministic;
    /* The subject turns integer weights into its own type to multiply them, so the reference is given those
     * values. */
    bool widens_integer_weights;
    /* Set by `rig_in_team`. Only the subject is a member; the reference has the same heads, and is alone. */
    struct team team;
    struct collectives *members;
};

struct rig {
    struct rig_shape shape; /* with its defaults filled in */
    struct backend *backend;
    const struct ops *ops;
    struct backend_options options;
    struct collectives collectives;
    struct range vocabulary;
    bool is_reference;
    bool reads_kv;       /* a case sets this if its results pass through the KV pool */
    bool stores_widened; /* see `widens_integer_weights` */
    bool rounds_inputs;  /* or if a back end may round them to int8 */
    uint64_t drawn;      /* random numbers so far */
    ARRAY(float) results;
    struct sample samples[64]; /* of the last step */
};

void rig_open(struct rig *rig, const struct subject *subject, struct rig_shape shape);
void rig_close(struct rig *rig);
bool rig_subject_is_cpu(void);

/* Seeded values in (-scale, scale) that every dtype holds exactly, if `scale` is a power of two. The caller
 * frees them. */
float *rig_random(struct rig *rig, size_t count, float scale);

/* Device arrays, with guard bytes after them that `rig_record` checks. */
void *rig_upload(struct rig *rig, const float *values, size_t count, enum dtype dtype);
/* Of the rows of `all` at these places. */
void *rig_upload_rows(struct rig *rig, const float *all, size_t width, const size_t *places, int32_t rows,
                      enum dtype dtype);
void *rig_random_array(struct rig *rig, size_t count, float scale, enum dtype dtype);
struct weight *rig_random_weight(struct rig *rig, struct weight_shape shape, float scale);

/* Runs `forward` as one step, and waits for it. */
void rig_step(struct rig *rig, const struct batch *batch, forward_function forward, void *context);
/* A step of one run, for operations that only need a row count. */
void rig_step_rows(struct rig *rig, int32_t rows, forward_function forward, void *context);

/* Appends a whole device array to `results`. */
void rig_record(struct rig *rig, const void *device, size_t count, enum dtype dtype);

/* Runs `run` on both back ends. Results may differ by `roundings` units of the coarsest type that the subject
 * computes in, relative to a result's size plus the results' root mean square. */
void rig_compare(struct rig_shape shape, void (*run)(struct rig *rig, const void *detail), const void *detail,
                 float roundings);

/* Runs `member` in a process of its own for each member of `team`, and fails if any does. */
void rig_in_team(struct team team, struct rig_shape shape,
                 void (*member)(struct rig_shape shape, const void *detail), const void *detail);
/* What a shape of attention on this rig has for its team. */
struct team rig_team(const struct rig *rig);
/* This member's, or without a team the first `alone`. */
struct range rig_heads(const struct rig *rig, int32_t alone);

/* Skips the running test unless the subject has integer kernels. */
void rig_require_integer_weights(void);

extern const struct subject rig_reference;

/* Each file's tests; they return how many failed. */
int run_linear_tests(void);
int run_coded_tests(void);
int run_gpu_product_tests(void);
int run_lora_tests(void);
int run_row_tests(void);
int run_mixture_tests(void);
int run_attention_tests(void);
int run_gpu_attention_tests(void);
int run_head_tests(void);
int run_latent_tests(void);
int run_recurrence_tests(void);
int run_entry_tests(void);
int run_sparse_tests(void);
int run_stream_tests(void);
int run_team_tests(void);
int run_fused_tests(void);
int run_encoding_tests(void);
int run_sampling_tests(void);
