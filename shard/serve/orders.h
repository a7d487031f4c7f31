/* A shard's life after its setup: it loads the model and serves, and obeys the orders of comm/link/weights.h.
 */
#pragma once

#include "shard/serve/shard_link.h"

/* Returns the frame that ended it, whose payload is in `link->in`. It changes `setup` as the orders say.
 * `own_model` is as for `model_files_open`. */
enum link_frame orders_serve(struct shard_link *link, struct link_setup *setup, const char *own_model,
                             struct collectives *stage);
