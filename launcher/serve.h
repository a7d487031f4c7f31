/* `trireme serve`, in both its forms. */
#pragma once

#include "launcher/options.h"

/* Returns the exit status. */
int serve(const struct options *options);
