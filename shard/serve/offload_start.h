/* Sets up a loaded shard's KV outside the device. */
#pragma once

#include "shard/serve/start.h"

/* Sets `started->offload`, if the options ask for any. Collective. */
bool offload_start_up(struct started *started, const struct link_setup *setup, struct collectives *stage,
                      struct error *error);
