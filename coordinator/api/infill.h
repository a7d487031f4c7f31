/* Prompts that ask for the text between a prefix and a suffix, for models that have tokens for it. Runs on
 * worker threads. */
#pragma once

#include "coordinator/api/request.h"

/* Adds such a prompt, and makes the request stop at the tokens that end a middle. Both texts are JSON
 * strings, and `options` may hold `add_special_tokens`. */
bool infill_add_prompt(struct request *request, const cJSON *prefix, const cJSON *suffix,
                       const cJSON *options, struct error *error);
