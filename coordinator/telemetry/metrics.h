/* The metrics: vLLM's, with its names, types, labels and buckets, and then the cluster's own. */
#pragma once

#include "coordinator/http/exchange.h"
#include "coordinator/telemetry/telemetry.h"

/* `max_context` is 0 while it is not known. */
void metrics_send(const struct telemetry *telemetry, int32_t max_context, struct http_exchange *exchange);
