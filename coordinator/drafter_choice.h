/* Finds the model that --speculative-config names, and puts it into the shards' setup. */
#pragma once

#include "comm/link/link.h"
#include "coordinator/speculative_config.h"

/* `setup` has the served model, whose files are in `served_folder`. `files` are those of a hub model that are
 * to be downloaded here. A drafter that is not supported is logged and left out, and is no failure. */
bool drafter_choose(const struct speculative_config *config, const char *served_folder, unsigned files,
                    struct link_setup *setup, struct error *error);
