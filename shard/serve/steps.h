/* A loaded shard's loop. All shards of a stage run each plan, and in the last stage the first one answers. */
#pragma once

#include "shard/serve/shard_link.h"
#include "shard/serve/start.h"

struct steps;

/* Says that the shard is ready. All slots are free, and the first plan has the number 0. */
struct steps *steps_start(struct shard_link *link, struct started *started, const struct link_setup *setup,
                          struct collectives *stage);
/* Accepts NULL. */
void steps_stop(struct steps *steps);

/* Runs plans until another frame comes, which it returns. Before LINK_ORDER it answers all plans. If a step
 * fails, it tells the coordinator and ends the process. */
enum link_frame steps_run(struct steps *steps);
