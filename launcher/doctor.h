/* `trireme doctor`: what each rank of a job would run on, and how quickly the ranks can sum. */
#pragma once

#include "launcher/options.h"

/* Returns the exit status: a failure if the ranks could not serve together. */
int doctor(const struct options *options);
