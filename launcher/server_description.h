/* What a server tells clients about how it was started, so that a benchmark can record it. */
#pragma once

#include "launcher/options.h"

/* A JSON object with `version`, `build`, `hardware`, and the `flags` that differ from their defaults. It
 * holds no secret. The text lasts as long as the arguments. */
const char *server_description(const struct options *options);
