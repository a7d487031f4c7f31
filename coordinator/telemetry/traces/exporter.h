/* A bounded queue of spans, and the thread that posts them to a collector in batches. Whoever adds a span
 * never waits for the collector: when the queue is full, the span is dropped, and the log counts it. */
#pragma once

#include "coordinator/telemetry/traces/settings.h"

struct exporter;

/* `settings` must outlive the exporter. */
struct exporter *exporter_create(const struct trace_settings *settings);
/* Gives the queued spans two seconds at most to leave. */
void exporter_destroy(struct exporter *exporter);

void exporter_add(struct exporter *exporter, const struct otlp_span *span);
