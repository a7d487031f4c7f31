/* `trireme doctor`: what each rank of a job would run on, and how fast the ranks can all-reduce. */
#pragma once

#include "launcher/options.h"

/* Returns the exit status: a failure if the ranks could not serve together. */
int doctor(const struct options *options);
