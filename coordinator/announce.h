/* The log lines that tell an operator that a replica, and then the server, is ready. */
#pragma once

#include "coordinator/api/ability.h"
#include "coordinator/cluster/replica.h"
#include "coordinator/schedule/scheduler.h"

void announce_replica(const struct replica *replica, const struct link_setup *setup, bool by_number);
/* `requested` is --max-model-len, or 0. */
void announce_context(int32_t context, int32_t requested, const struct model_config *model,
                      struct scheduler_counts counts);
void announce_example(const char *url, const struct served_model *model);
