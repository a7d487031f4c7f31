/* Writes tool calls as a model of some format would, for a chat template that does not render them. */
#pragma once

#include "base/json.h"
#include "coordinator/text/tools/formats.h"

/* `calls` is a list in the form that templates take: each call, or its `function`, has a `name` and
 * `arguments`. Arguments that are a string are written as they are, if the format has them as JSON. The text
 * is packed like a cJSON string. */
void call_writer_write(const struct call_format *format, const cJSON *calls, struct buffer *out);
