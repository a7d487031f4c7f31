/* A shard process: one MPI rank that holds a slice of the model and does what the coordinator's plans say. */
#pragma once

#include <stdbool.h>

/* Serves until the link closes. Only rank 0 uses the link: `link_socket` if that is not -1, else a connection
 * to `link_address`. False after a failure that the coordinator could not be told of; that one is logged. */
bool shard_run(int link_socket, const char *link_address);
