/* A loaded shard's loop. The first shard of each stage reads each plan from its link and broadcasts it. All
 * shards of the stage then do the same, and in the last stage the first one answers. */
#pragma once

#include "shard/serve/monitor.h"
#include "shard/serve/start.h"

struct shard_link {
    int socket;
    struct monitor *monitor;
    struct buffer in; /* the last frame's payload */
};

/* Says that the shard is ready, and runs plans until another frame comes, which it returns. If a step fails,
 * it tells the coordinator and ends the process. */
enum link_frame steps_serve(struct shard_link *link, struct started *started, const struct link_setup *setup,
                            struct collectives *stage);
