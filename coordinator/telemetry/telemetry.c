#include "coordinator/telemetry/telemetry.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log_format.h"
#include "coordinator/http/server.h"
#include "coordinator/telemetry/summary_log.h"

#define USUAL_PROMPT_CHARACTERS 1000
#define STATUS_CLIENT_LEFT 499 /* as nginx has it */

double telemetry_unix_seconds(void)
{
    struct timeval now;
    gettimeofday(&now, NULL);
    return (double)now.tv_sec + (double)now.tv_usec * 1e-6;
}

struct telemetry *telemetry_create(struct event_base *loop, struct telemetry_config config)
{
    struct telemetry *telemetry = memory_new(1, sizeof *telemetry);
    telemetry->config = config;
    telemetry->started_at = telemetry_unix_seconds();
    statistics_init(&telemetry->statistics);
    if (!config.options.no_summaries)
        telemetry->summaries =
            summary_log_create(loop, config.options.summary_seconds, config.engine, &telemetry->statistics);
    return telemetry;
}

void telemetry_destroy(struct telemetry *telemetry)
{
    if (telemetry->summaries)
        summary_log_destroy(telemetry->summaries);
    statistics_free(&telemetry->statistics);
    free(telemetry);
}

int32_t telemetry_prompt_characters(const struct telemetry *telemetry)
{
    const struct telemetry_options *options = &telemetry->config.options;
    if (options->no_request_lines)
        return 0;
    if (options->prompt_characters >= 0)
        return options->prompt_characters;
    return options->logs_prompts ? USUAL_PROMPT_CHARACTERS : 0;
}

/* Probes and scrapers ask every few seconds, and their lines would bury the rest of the log. */
static bool is_routine_poll(const struct http_record *record)
{
    static const char *const polled[] = {
        "/health",
        "/ping",
        "/metrics",
        "/cluster",
        "/v2/health/live",
        "/v2/health/ready",
        "/v2/models/*/ready",
    };
    if (!record->route || (record->status != HTTP_OK && record->status != HTTP_SERVUNAVAIL))
        return false;
    for (size_t i = 0; i < COUNT_OF(polled); i++)
        if (strcmp(record->route->path, polled[i]) == 0)
            return true;
    return strcmp(record->route->path, "/") == 0 && record->route->method == EVHTTP_REQ_GET;
}

void telemetry_end_exchange(struct telemetry *telemetry, const struct http_record *record,
                            const char *details)
{
    if (is_routine_poll(record))
        return;
    int status = record->status ? record->status : STATUS_CLIENT_LEFT;
    double seconds = clock_seconds() - record->arrived_at;
    statistics_end_exchange(&telemetry->statistics, record, status, seconds);
    if (telemetry->config.options.no_request_lines)
        return;
    struct buffer fields = {0};
    log_field_word(&fields, "id", record->id);
    log_field_word(&fields, "client", record->peer);
    log_field_word(&fields, "method", record->method);
    log_field_word(&fields, "path", record->path);
    log_field_integer(&fields, "status", status);
    log_field_seconds(&fields, "seconds", seconds);
    if (record->abandoned)
        log_field_true(&fields, "abandoned");
    buffer_append_string(&fields, buffer_text(&record->note));
    buffer_append_string(&fields, details);
    log_info_with_fields("request", &fields);
    buffer_free(&fields);
}
