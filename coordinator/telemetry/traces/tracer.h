/* OpenTelemetry traces: vLLM's `llm_request` span for each request that ran the model. A span holds counts,
 * times and the request's id, and no text of a prompt, a reply or an error. Event loop only. */
#pragma once

#include "coordinator/telemetry/statistics.h"

struct tracer;

/* `endpoint` is --otlp-traces-endpoint, or NULL. Leaves `*tracer` NULL if tracing is off. */
bool tracer_create(const char *endpoint, struct tracer **tracer, struct error *error);
/* Waits two seconds at most for the last spans to leave. */
void tracer_destroy(struct tracer *tracer);

/* All choices of all prompts of a request, together. */
struct traced_request {
    const char *model;
    const char *finish; /* as in the log */
    int failure_status; /* of a failure that the HTTP status may not show; otherwise 0 */
    bool generates;     /* the next four count only if this is set */
    float temperature;
    float top_p;
    int32_t choices;
    int32_t max_tokens;
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t generated_tokens;
    /* By `clock_seconds`, and 0 for what never happened. */
    double queued_at;
    double admitted_at;
    double first_result_at;
    double last_result_at;
};

struct trace_id_text {
    char text[33]; /* empty if the request is not sampled */
};

/* Call as the exchange ends. */
struct trace_id_text tracer_add(struct tracer *tracer, const struct http_record *record,
                                const struct traced_request *request);
