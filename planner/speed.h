/* A roofline model of a step. docs/planning.md says what it counts, and what it leaves out. */
#pragma once

#include "planner/estimate.h"

/* The bytes that a shard sends for one decoded token, assuming float32 everywhere, and all-reduces over a
 * ring. */
double speed_sent_bytes(const struct question *question, const struct layout *layout,
                        const struct footprint *footprint);

struct speed speed_of_replica(const struct question *question, const struct layout *layout,
                              int32_t first_device, const struct shard_estimate *shards, int32_t sequences);
