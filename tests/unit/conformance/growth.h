/* Two sequences that grow over scattered pages, step by step. Every input is a function of its sequence and
 * position, so that it is the same however they are cut into steps, and on every member of a team. */
#pragma once

#include "tests/unit/conformance/rig.h"

enum {
    GROWN_SEQUENCES = 2
};

enum {
    WHOLE_TABLE,
    DIVIDED_TABLE, /* among the rig's team, if it has one */
    GROWN_TABLES,
};

struct growth_plan {
    int steps;
    int32_t rows[6][GROWN_SEQUENCES];
    int unseen_steps; /* so many at the start only fill the caches, which saves the reference its time */
};

struct growth {
    struct rig *rig;
    int32_t pages; /* of a cache */
    bool is_seen;  /* the current step */
    struct batch batch;
    const int32_t *sequences; /* [rows] */
    int32_t longest;
    float *outputs; /* [sequences, longest, width], from `growth_record` */
    size_t output_count;
};

/* `shape`, with the limits that the plan needs. */
struct rig_shape growth_shape(struct rig_shape shape, const struct growth_plan *plan);
struct growth growth_start(struct rig *rig);
/* Calls `step` with each of the plan's batches. */
void growth_run(struct growth *growth, const struct growth_plan *plan, void (*step)(void *context),
                void *context);
void growth_end(struct growth *growth);

/* Eighths from -1 to 1, which FP8 holds exactly too. */
float growth_value(uint64_t key, int32_t sequence, int32_t index, int32_t column);
/* Some columns of the step's rows, where `period` positions in a row have the same values. */
void *growth_matrix(const struct growth *growth, uint64_t key, struct range columns, int32_t period,
                    enum dtype dtype);
/* Of some of the model's heads. */
float *growth_sinks(struct rig *rig, struct range heads);
/* Its pages have room for another cache between them, and hold NaNs. */
struct entry_cache growth_entry_cache(const struct growth *growth, struct entry_layout layout, int32_t table);
/* Records out[rows, width] of the activation type in the rig's results, and in `outputs`. */
void growth_record(struct growth *growth, const void *out, int32_t width);

/* `run` grows the sequences by a plan and returns them. Both plans must end at the same lengths. */
void growth_assert_same_bits(struct rig_shape shape, const struct growth_plan plans[2],
                             struct growth (*run)(struct rig *rig, const struct growth_plan *plan,
                                                  const void *detail),
                             const void *detail);
