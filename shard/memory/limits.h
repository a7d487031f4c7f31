/* The limits that size a shard's memory, derived from the server's options and the shard's slice. A starting
 * shard, `trireme plan` and `-tp auto` all take the limits from here. */
#pragma once

#include "comm/link/link.h"
#include "kernels/ops.h"
#include "model/slice.h"

/* The longest sequence that the server was asked to take. */
int32_t limits_context(const struct link_setup *setup);

/* The cache groups are the same on every shard. */
struct cache_groups limits_cache_groups(const struct link_setup *setup);

/* The most rows that the scheduler puts in a step. */
int32_t limits_step_rows(const struct engine_options *engine, bool on_gpu);

/* The most tokens that it samples in a step: one for each sequence, and some more for proposals. */
int32_t limits_step_draws(const struct link_setup *setup);

/* The store of supplied rows, which is the same on every shard. */
struct store_shape limits_store(const struct link_setup *setup, bool on_gpu);

/* The cache groups of a drafter: its layers all use the first table of its target. A drafter with a `window`
 * has no pools, and so no use for this. */
struct cache_groups limits_drafter_groups(const struct link_setup *setup);

/* The slice of the setup's drafter on that shard, or NULL if it has none. `config` is filled in for it. */
struct model_slice *limits_drafter_slice(const struct link_setup *setup, int32_t shard,
                                         struct model_config *config);

/* The back end's options, except for `collectives`, `threads` and the rows of a step, which depend on the
 * device. `drafter` may be NULL. The caller frees `vocabulary`. */
struct backend_options limits_of_backend(const struct link_setup *setup, const struct model_slice *slice,
                                         const struct model_slice *drafter, int32_t stage,
                                         enum dtype checkpoint_dtype);
/* Adds the rows of a step, once the device is known. An encoder's one sequence, or a band of a vision
 * tower, may have more than `limits_step_rows`. */
void limits_size_steps(const struct engine_options *engine, bool on_gpu, struct backend_options *options);

/* `options` are complete. */
struct buffer_limits limits_of_buffers(const struct link_setup *setup, const struct backend_options *options);

/* A drafter takes no supplied rows. */
static inline struct buffer_limits limits_of_drafter_buffers(struct buffer_limits of_target)
{
    of_target.rows[ROW_PER_SUPPLIED] = 0;
    return of_target;
}
