/* Runs a small seeded case on a back end and on the scalar reference, and compares their results. A start-up
 * check is made of these. A case keeps whatever of a model selects a kernel (types, head size, alignments),
 * and shrinks the rest until the reference needs only milliseconds. Its rows are `max_hidden_size` wide. */
#pragma once

#include "base/memory.h"
#include "kernels/ops.h"

enum {
    TRIAL_ROWS = 320, /* also its longest context */
    TRIAL_SLOTS = 8,
};

/* One side of a comparison. After a failure, the functions below do nothing, and return NULL. */
struct trial {
    struct backend *backend;
    const struct ops *ops;
    const struct backend_options *options;
    const void *detail;  /* the case's own */
    bool is_all_float32; /* a case sets this if no 16-bit value is on the way to its results */
    uint64_t drawn;      /* random numbers so far */
    ARRAY(float) results;
    ARRAY(int32_t) tokens;              /* results that must be equal */
    struct sample samples[TRIAL_SLOTS]; /* of the last step */
    bool failed;
    struct error failure;
};

struct trial_case {
    /* NULL, or adds what this case needs to the options that all cases share. */
    void (*choose_options)(const struct backend_options *model, const void *detail,
                           struct backend_options *small);
    void (*run)(struct trial *trial);
};

/* `options` points to the other members, so this must not move. */
struct trial_setup {
    struct backend_options options;
    struct collectives alone;
    struct collectives team; /* see `trial_team` */
    struct range vocabulary;
};

void trial_set_up(struct trial_setup *setup, const struct backend_options *model,
                  const struct trial_case *tried, const void *detail);
/* `subject` was created with `setup->options`. False, with the difference, unless its results are right. */
bool trial_compare(const struct trial_setup *setup, struct backend *subject, const struct trial_case *tried,
                   const void *detail, struct error *error);

/* For the cases. */

/* For a model whose cache a team divides: a team of two with `heads` heads each, of which this shard is the
 * first. The other member only echoes what this one sends. Attention then leaves out that member's positions,
 * on every back end that exchanges queries. `trial_allow_team` makes them all do so. */
struct team trial_team(int32_t heads);
void trial_allow_team(const struct team *team, struct backend_options *small);

/* `size` if it is at most `small`, a multiple of 32. Otherwise a size near `small` with the same alignment.
 */
int32_t trial_size_like(int32_t size, int32_t small);
uint32_t trial_draw(struct trial *trial, uint32_t below);
/* Eighths from -1 to 1, times `scale`. Every type holds them exactly, FP8 too, if that is a power of two. */
void trial_fill(struct trial *trial, void *host, enum dtype dtype, size_t count, float scale);
void *trial_upload(struct trial *trial, const void *host, size_t bytes);
void *trial_array(struct trial *trial, size_t count, enum dtype dtype, float scale);
struct weight *trial_weight(struct trial *trial, struct weight_shape shape, float scale);
/* Notes that the device is full if `allocated` is NULL, and returns it. */
void *trial_require(struct trial *trial, void *allocated);

/* Runs one step and waits for it. In `batch`, rows, positions and KV rows follow from the runs and the page
 * table, which all runs share. Missing tokens count from 0, and missing pages too. */
void trial_step(struct trial *trial, struct batch batch, forward_function forward, void *context);
void trial_step_rows(struct trial *trial, int32_t rows, forward_function forward, void *context);
/* Appends device memory to `results`. */
void trial_record(struct trial *trial, const void *device, size_t count, enum dtype dtype);
