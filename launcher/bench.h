/* `trireme bench`: its flags, and the server that it starts when given a model. */
#pragma once

#include "launcher/options.h"

/* The benchmark's flags, then those of `serve` that have other names. */
struct option_table bench_option_table(void);
/* Refuses a flag of `serve` when no server is to be started. */
bool bench_check_flags(const struct options *options, struct error *error);

/* Returns the exit status. */
int bench(const struct options *options);
