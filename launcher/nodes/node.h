/* A node other than the first: dials the coordinator, and runs a daemon for each mpirun there that asks. */
#pragma once

#include "launcher/nodes/node_options.h"

struct node_config {
    struct node_options nodes;
    const char *secret;
    const char *model; /* as typed here */
    double patience;   /* seconds to wait for a coordinator */
};

/* Returns true if the coordinator's shutdown or a signal ended it. */
bool node_run(const struct node_config *config, struct error *error);
