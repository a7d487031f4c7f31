/* The three ways to launch. Each returns the exit status. */
#pragma once

#include "launcher/options.h"

/* Starts mpirun, and again after a fault; or, under a user's mpirun, is one of the shards. */
int serve(const struct options *options);
/* Waits for groups of shards to join. */
int serve_as_coordinator(const struct options *options);
int serve_as_shard(const struct options *options);
