/* What the Python code of Kimi's tokenizer does to the tools before it renders the chat template. */
#pragma once

#include "base/json.h"

/* A copy in which every object's keys are sorted. The caller frees it. */
cJSON *kimi_tools_sort(const cJSON *tools);

/* The sorted tools as TypeScript declarations: the string that K2.5's template reads as `tools_ts_str`. The
 * caller frees it. NULL if a schema has no such form; the template then prints the tools as JSON. */
cJSON *kimi_tools_declare(const cJSON *sorted);
