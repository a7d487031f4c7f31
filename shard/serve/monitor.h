/* A thread that tells the coordinator how this shard is doing, and ends the process when the link has closed
 * and the shard does not leave by itself: it may be inside a collective that will never end. */
#pragma once

#include "comm/link/link.h"

struct monitor;

/* From here on, all sending over `link` must go through the monitor. */
struct monitor *monitor_start(int link);
void monitor_stop(struct monitor *monitor);

/* A send to a closed link is ignored: the next read finds it closed. */
void monitor_send(struct monitor *monitor, const struct buffer *frames);
void monitor_send_failure(struct monitor *monitor, const struct error *error);
void monitor_set_times(struct monitor *monitor, struct link_times times);
/* All shards are leaving in good order, so this one gets the time to free its device. */
void monitor_allow_exit(struct monitor *monitor);
