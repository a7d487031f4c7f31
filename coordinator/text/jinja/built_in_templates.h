/* Chat templates that are part of the program, for models whose makers format a chat in code. Their sources
 * are in templates/. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

/* Appends the template for this `model_type` of a config.json. False if there is none. */
bool built_in_template(const char *model_type, struct buffer *out);
