/* The API keys, from --api-key and --admin-api-key or else the environment. */
#pragma once

#include "launcher/options.h"

/* Moves them into `options`, out of the environment that the shards inherit and out of the arguments that
 * `ps` shows. No error quotes one. If this process `serves`, an empty key is refused unless another source
 * gives one. */
bool keys_take(struct options *options, bool serves, struct error *error);
