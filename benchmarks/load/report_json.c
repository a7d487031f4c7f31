/* The JSON report. A figure that has no samples is null. */
#include <math.h>
#include <stdio.h>

#include "benchmarks/load/report.h"

static void add_text(cJSON *object, const char *key, const char *text)
{
    cJSON_AddItemToObject(object, key, text ? cJSON_CreateString(text) : cJSON_CreateNull());
}

static void add_unbounded(cJSON *object, const char *key, double value)
{
    cJSON_AddItemToObject(object, key, isinf(value) ? cJSON_CreateString("inf") : cJSON_CreateNumber(value));
}

static void add_setup(cJSON *result, const struct report *report, const struct run *run)
{
    const struct bench_options *options = report->settings->options;
    const char *backend = report->settings->chat ? "openai-chat" : "openai";
    char date[32];
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", &report->date);
    add_text(result, "date", date);
    add_text(result, "endpoint_type", backend);
    add_text(result, "backend", backend);
    add_text(result, "label", options->label);
    add_text(result, "model_id", report->target->model);
    add_text(result, "tokenizer_id", options->tokenizer ? options->tokenizer : report->target->model);
    cJSON_AddNumberToObject(result, "num_prompts", (double)run->count);
    add_unbounded(result, "request_rate", options->request_rate);
    add_unbounded(result, "burstiness", options->burstiness);
    cJSON_AddNumberToObject(result, "max_concurrency", run->concurrency ? (double)run->concurrency : NAN);
    cJSON_AddItemToObject(result, "server_info", cJSON_Duplicate(report->server, true));
    cJSON_AddItemToObject(result, "client_info", cJSON_Duplicate(report->client, true));
}

static void add_totals(cJSON *result, const struct report *report, const struct summary *summary)
{
    const struct {
        const char *key;
        double value;
    } totals[] = {
        {"duration", summary->seconds},
        {"completed", (double)summary->completed},
        {"failed", (double)summary->failed},
        {"total_input_tokens", (double)summary->input_tokens},
        {"total_cached_tokens", (double)summary->cached_tokens},
        {"total_output_tokens", (double)summary->output_tokens},
        {"request_throughput", summary_rate(summary, (int64_t)summary->completed)},
        {"request_goodput",
         report->settings->has_goodput ? summary_rate(summary, (int64_t)summary->good) : NAN},
        {"output_throughput", summary_rate(summary, summary->output_tokens)},
        {"total_token_throughput", summary_rate(summary, summary->input_tokens + summary->output_tokens)},
        {"max_output_tokens_per_s", (double)summary->most_tokens_in_a_second},
        {"max_concurrent_requests", summary->most_in_flight},
        {"client_cpu_seconds", summary->client_seconds},
        {"spec_decode_acceptance_rate", summary_acceptance_rate(summary)},
        {"spec_decode_acceptance_length", summary_acceptance_length(summary)},
        {"spec_decode_num_drafts", summary->drafted.drafts},
        {"spec_decode_draft_tokens", summary->drafted.tokens},
        {"spec_decode_accepted_tokens", summary->drafted.accepted},
    };
    for (size_t i = 0; i < COUNT_OF(totals); i++)
        cJSON_AddNumberToObject(result, totals[i].key, totals[i].value);
    cJSON *failures = cJSON_AddObjectToObject(result, "failures");
    for (size_t i = 0; i < summary->failures.count; i++)
        cJSON_AddNumberToObject(failures, summary->failures.items[i].reason,
                                (double)summary->failures.items[i].count);
}

static void add_statistic(cJSON *result, const char *statistic, enum metric metric, double value)
{
    char key[64];
    snprintf(key, sizeof key, "%s_%s_ms", statistic, metric_names[metric].key);
    cJSON_AddNumberToObject(result, key, value);
}

static void add_metric(cJSON *result, const struct report *report, const struct summary *summary,
                       enum metric metric)
{
    add_statistic(result, "mean", metric, summary_mean(summary, metric));
    add_statistic(result, "median", metric, summary_percentile(summary, metric, 50));
    add_statistic(result, "std", metric, summary_deviation(summary, metric));
    const struct number_list *percentiles = &report->settings->percentiles;
    for (size_t i = 0; i < percentiles->count; i++) {
        char name[32];
        snprintf(name, sizeof name, "p%g", percentiles->items[i]);
        add_statistic(result, name, metric, summary_percentile(summary, metric, percentiles->items[i]));
    }
}

static void append_to(cJSON *result, const char *key, cJSON *item)
{
    cJSON *list = json_get(result, key);
    cJSON_AddItemToArray(list ? list : cJSON_AddArrayToObject(result, key), item);
}

/* Times are in seconds, and start_times count from the start of the run. */
static void add_details(cJSON *result, const struct run *run, const struct request *request)
{
    const struct number_list *times = &request->token_times;
    double start = request->sent_at > 0 ? request->sent_at - run->started_at : NAN;
    append_to(result, "input_lens", cJSON_CreateNumber((double)request->input_tokens));
    append_to(result, "output_lens",
              cJSON_CreateNumber(request->failure ? 0 : (double)request->output_tokens));
    append_to(result, "start_times", cJSON_CreateNumber(start));
    append_to(result, "queue_times", cJSON_CreateNumber(start - request->arrival));
    append_to(result, "ttfts", cJSON_CreateNumber(times->count ? times->items[0] - request->sent_at : NAN));
    append_to(result, "latencies",
              cJSON_CreateNumber(request->failure ? NAN : request->answered_at - request->sent_at));
    cJSON *gaps = cJSON_CreateArray();
    for (size_t i = 1; i < times->count; i++)
        cJSON_AddItemToArray(gaps, cJSON_CreateNumber(times->items[i] - times->items[i - 1]));
    append_to(result, "itls", gaps);
    struct buffer text = {0};
    json_write_bytes(&text, buffer_text(&request->text), request->text.length);
    append_to(result, "generated_texts", cJSON_CreateRaw(text.data));
    buffer_free(&text);
    append_to(result, "errors", cJSON_CreateString(request->failure ? request->failure : ""));
}

void report_json(const struct report *report, const struct summary *summary, const struct run *run,
                 struct buffer *out)
{
    const struct settings *settings = report->settings;
    cJSON *result = cJSON_CreateObject();
    add_setup(result, report, run);
    add_totals(result, report, summary);
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        if (settings->reported[metric])
            add_metric(result, report, summary, metric);
    for (size_t i = 0; settings->options->save_detailed && i < run->count; i++)
        add_details(result, run, &run->requests[i]);
    for (const cJSON *pair = settings->metadata->child; pair; pair = pair->next)
        if (!cJSON_GetObjectItemCaseSensitive(result, pair->string))
            add_text(result, pair->string, pair->valuestring);
    json_write_value(out, result);
    buffer_append_byte(out, '\n');
    cJSON_Delete(result);
}
