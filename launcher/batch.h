/* `trireme run-batch`: answers a file of requests, through a server of its own. */
#pragma once

#include "launcher/options.h"

/* Its own flags, then those of `serve`. */
struct option_table batch_option_table(void);

/* Returns the exit status. */
int batch_run(const struct options *options);
