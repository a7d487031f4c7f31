/* What an operator sees of the server: the request log and its summaries, the metrics, traces, and the status
 * page. It knows no wire format; the routes report to it. Event loop only. */
#pragma once

#include "coordinator/engine/engine.h"
#include "coordinator/telemetry/options.h"
#include "coordinator/telemetry/statistics.h"

/* What these fields point to must outlive the telemetry. */
struct telemetry_config {
    struct telemetry_options options;
    const struct engine *engine;
    struct tracer *tracer; /* NULL if tracing is off */
    const char *model_name;
    bool prefix_caching;
    int32_t draft_depth;
    int32_t max_loras; /* 0 without LoRA */
};

struct telemetry {
    struct telemetry_config config;
    double started_at; /* in Unix time */
    struct statistics statistics;
    struct summary_log *summaries; /* NULL if they are off */
};

struct telemetry *telemetry_create(struct event_base *loop, struct telemetry_config config);
void telemetry_destroy(struct telemetry *telemetry);

double telemetry_unix_seconds(void);

/* How many characters of a request's prompts go into its log line. */
int32_t telemetry_prompt_characters(const struct telemetry *telemetry);
/* Counts the exchange, and logs it with `details`, which are fields as base/log_format.h writes them. */
void telemetry_end_exchange(struct telemetry *telemetry, const struct http_record *record,
                            const char *details);
