/* The flags of `vllm serve` that have no effect here. One that would have changed an answer, or who can reach
 * the server, is refused. */
#pragma once

#include "launcher/option_parser.h"

struct option_table vllm_flags(void);

/* Logs a line for each ignored flag that was given. */
void vllm_flags_announce(const struct option_notes *given);
