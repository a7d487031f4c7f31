/* A roofline model of a step. docs/planning.md says what it counts, and what it leaves out. */
#pragma once

#include "planner/estimate.h"

/* The bytes that a shard sends for one row, assuming float32 all-reduces over a ring. */
double speed_sent_bytes(const struct model_config *model, const struct layout *layout,
                        const struct partition *partition);

struct speed speed_of_replica(const struct question *question, const struct layout *layout,
                              int32_t first_device, const struct shard_estimate *shards, int32_t sequences);
