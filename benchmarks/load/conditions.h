/* What a result was measured with, so that a stored one can be compared and repeated. */
#pragma once

#include "benchmarks/load/target.h"

/* Both return a new object. The server's has `version`, `build`, `hardware`, `flags` and `shards`, each null
 * if the server does not tell it. Call it after `target_connect`. */
cJSON *conditions_of_server(struct target *target);
cJSON *conditions_of_client(void);
