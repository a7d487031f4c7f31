/* A shard's end of its link. The first shard of each stage reads the coordinator's frames, and broadcasts
 * them to the others. */
#pragma once

#include "base/types/collectives.h"
#include "shard/serve/monitor.h"

struct shard_link {
    int socket;
    struct monitor *monitor;
    struct buffer in; /* the last frame's payload */

    /* For `struct link_times`. */
    double ready_at; /* 0 until the shard has been ready */
    double collectives_at_ready;
    double waited;
};

/* Waits for the next frame, and brings it to every shard of the stage. Collective. */
enum link_frame shard_link_receive(struct shard_link *link, struct collectives *stage);

/* Sends one frame, whose payload may be empty. */
void shard_link_send(const struct shard_link *link, enum link_frame frame, const void *payload, size_t bytes);

/* Gives the monitor the times so far. They count from the first call. */
void shard_link_report_times(struct shard_link *link, const struct collectives *stage);
