/* Sets up a loaded shard's KV outside the device. */
#pragma once

#include "shard/serve/start.h"

/* Sets `started->offload`, if the options ask for any. Collective. */
bool offload_start_up(struct started *started, const struct link_setup *setup, struct collectives *stage,
                      struct error *error);
/* After other weights have been filled in: no KV of the old ones is found any more. Collective. */
void offload_start_over(struct started *started, const struct link_setup *setup, struct collectives *stage);
