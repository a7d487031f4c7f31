/* Logs a line of statistics at intervals, while there is work. */
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/telemetry/statistics.h"

struct summary_log *summary_log_create(struct event_base *loop, double seconds, const struct engine *engine,
                                       const struct statistics *statistics);
void summary_log_destroy(struct summary_log *log);
