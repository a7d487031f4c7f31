/* The flags of `vllm serve` that have no effect here. One that would have changed an answer, or who can reach
 * the server, is refused. */
#pragma once

#include "launcher/option_parser.h"

/* Adds a row for each, unless `rows` has a flag of that name. */
void vllm_flags_add(struct option_rows *rows);

/* Logs a line for each ignored flag that was given. */
void vllm_flags_announce(const struct option_notes *given);
