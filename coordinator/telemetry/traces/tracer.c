#include "coordinator/telemetry/traces/tracer.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/http/server.h"
#include "coordinator/telemetry/traces/exporter.h"

struct tracer {
    struct trace_settings settings;
    struct exporter *exporter;
};

bool tracer_create(const char *endpoint, struct tracer **tracer, struct error *error)
{
    struct trace_settings settings;
    bool ok = trace_settings_read(&settings, endpoint, error);
    /* A cluster may set these variables for every program, and that must not stop this one. */
    if (!ok && !endpoint)
        log_warning("no spans are sent: %s", error->message);
    if (!ok || !settings.url) {
        trace_settings_free(&settings);
        return ok || !endpoint;
    }
    *tracer = memory_new(1, sizeof **tracer);
    (*tracer)->settings = settings;
    (*tracer)->exporter = exporter_create(&(*tracer)->settings);
    log_info("sending spans to %s", settings.shown_url);
    return true;
}

void tracer_destroy(struct tracer *tracer)
{
    exporter_destroy(tracer->exporter);
    trace_settings_free(&tracer->settings);
    free(tracer);
}

static void draw_id(uint8_t *id, size_t size)
{
    CHECK(getrandom(id, size, 0) == (ssize_t)size);
}

/* A share is taken by the id's last eight bytes, as in OpenTelemetry's Python SDK, so that services with the
 * same share keep the same traces. */
static bool is_sampled(const struct trace_settings *settings, const struct otlp_span *span)
{
    if (span->has_parent && settings->follows_parent)
        return span->context.is_sampled;
    uint64_t bits;
    memcpy(&bits, span->context.trace_id + TRACE_ID_BYTES - sizeof bits, sizeof bits);
    return settings->sampled_share >= 1 || be64toh(bits) < (uint64_t)(settings->sampled_share * 0x1p64);
}

/* The number as the client wrote it: 0.7, and not 0.699999988. */
static double widen(float value)
{
    char text[32];
    snprintf(text, sizeof text, "%.7g", (double)value);
    return strtod(text, NULL);
}

static void add_request(struct otlp_attributes *to, const struct http_record *record,
                        const struct traced_request *request)
{
    otlp_add_text(to, "gen_ai.request.id", record->id);
    otlp_add_text(to, "gen_ai.request.model", request->model);
    if (request->generates) {
        otlp_add_number(to, "gen_ai.request.temperature", widen(request->temperature));
        otlp_add_number(to, "gen_ai.request.top_p", widen(request->top_p));
        otlp_add_integer(to, "gen_ai.request.n", request->choices);
        otlp_add_integer(to, "gen_ai.request.max_tokens", request->max_tokens);
    }
    otlp_add_integer(to, "gen_ai.usage.prompt_tokens", request->prompt_tokens);
    otlp_add_integer(to, "gen_ai.usage.completion_tokens", request->generated_tokens);
    otlp_add_integer(to, "trireme.cached_tokens", request->cached_tokens);
    otlp_add_text(to, "trireme.finish", request->finish);
    if (record->route)
        otlp_add_text(to, "http.route", record->route->path);
    if (record->status)
        otlp_add_integer(to, "http.response.status_code", record->status);
}

static void add_interval(struct otlp_attributes *to, const char *key, double from, double until)
{
    if (from > 0 && until > 0)
        otlp_add_number(to, key, until - from);
}

static void add_latencies(struct otlp_attributes *to, const struct traced_request *request, double arrived_at,
                          double now)
{
    add_interval(to, "gen_ai.latency.e2e", arrived_at, now);
    add_interval(to, "gen_ai.latency.time_in_queue", request->queued_at, request->admitted_at);
    add_interval(to, "gen_ai.latency.time_to_first_token", arrived_at, request->first_result_at);
    add_interval(to, "gen_ai.latency.time_in_model_prefill", request->admitted_at, request->first_result_at);
    add_interval(to, "gen_ai.latency.time_in_model_decode", request->first_result_at,
                 request->last_result_at);
    add_interval(to, "gen_ai.latency.time_in_model_inference", request->admitted_at, request->last_result_at);
}

struct trace_id_text tracer_add(struct tracer *tracer, const struct http_record *record,
                                const struct traced_request *request)
{
    struct otlp_attributes attributes = {.owner = OTLP_SPAN};
    struct otlp_span span = {.name = "llm_request", .attributes = &attributes};
    span.has_parent = trace_context_read(&span.context, record->trace_parent, record->trace_state);
    if (!span.has_parent)
        draw_id(span.context.trace_id, TRACE_ID_BYTES);
    struct trace_id_text id = {""};
    if (!is_sampled(&tracer->settings, &span))
        return id;
    draw_id(span.id, TRACE_SPAN_ID_BYTES);

    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    double now = clock_seconds();
    span.end_nanoseconds = (uint64_t)date.tv_sec * 1000000000 + (uint64_t)date.tv_nsec;
    span.start_nanoseconds = span.end_nanoseconds - (uint64_t)((now - record->arrived_at) * 1e9);

    add_request(&attributes, record, request);
    add_latencies(&attributes, request, record->arrived_at, now);
    int failure = record->status >= HTTP_BADREQUEST ? record->status : request->failure_status;
    span.has_failed = failure;
    if (failure) {
        char type[16];
        snprintf(type, sizeof type, "%d", failure);
        otlp_add_text(&attributes, "error.type", type);
    }
    exporter_add(tracer->exporter, &span);
    buffer_free(&attributes.bytes);

    for (size_t i = 0; i < TRACE_ID_BYTES; i++)
        snprintf(id.text + 2 * i, sizeof id.text - 2 * i, "%02x", span.context.trace_id[i]);
    return id;
}
