/* `trireme plan`: its flags, and the command. */
#pragma once

#include "launcher/options.h"

/* Its own flags, then those of `serve` that bear on memory. */
struct option_table plan_option_table(void);

/* Returns the exit status. */
int plan_command(const struct options *options);
