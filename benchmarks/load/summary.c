#include "benchmarks/load/summary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

static void count_failure(struct summary *summary, const char *reason)
{
    size_t at = 0;
    while (at < summary->failures.count && strcmp(summary->failures.items[at].reason, reason) != 0)
        at++;
    if (at == summary->failures.count)
        ARRAY_PUSH(&summary->failures, (struct failure_count){memory_duplicate_string(reason), 0});
    struct failure_count *failures = summary->failures.items;
    struct failure_count raised = {failures[at].reason, failures[at].count + 1};
    for (; at > 0 && failures[at - 1].count < raised.count; at--)
        failures[at] = failures[at - 1];
    failures[at] = raised;
    summary->failed++;
}

static void count_success(struct summary *summary, const struct settings *settings,
                          const struct request *request)
{
    const struct number_list *times = &request->token_times;
    double first = 1000 * (times->items[0] - request->sent_at);
    double whole = 1000 * (request->answered_at - request->sent_at);
    double each = request->output_tokens > 1 ? (whole - first) / (double)(request->output_tokens - 1) : 0;
    ARRAY_PUSH(&summary->samples[METRIC_TTFT], first);
    ARRAY_PUSH(&summary->samples[METRIC_E2EL], whole);
    if (request->output_tokens > 1)
        ARRAY_PUSH(&summary->samples[METRIC_TPOT], each);
    for (size_t i = 1; i < times->count; i++)
        ARRAY_PUSH(&summary->samples[METRIC_ITL], 1000 * (times->items[i] - times->items[i - 1]));

    const double *limits = settings->goodput_limits;
    summary->good +=
        first <= limits[METRIC_TTFT] && each <= limits[METRIC_TPOT] && whole <= limits[METRIC_E2EL];
    summary->completed++;
    summary->without_usage += !request->has_usage;
    summary->input_tokens += request->input_tokens;
    summary->output_tokens += request->output_tokens;
    summary->cached_tokens += request->cached_tokens;
}

static int64_t find_busiest_second(const struct run *run)
{
    int64_t *tokens = memory_new((size_t)run->seconds + 1, sizeof *tokens);
    int64_t most = 0;
    for (const struct request *request = run->requests; request < run->requests + run->count; request++) {
        for (size_t i = 0; !request->failure && i < request->token_times.count; i++) {
            int64_t count = ++tokens[(size_t)(request->token_times.items[i] - run->started_at)];
            most = MAX(most, count);
        }
    }
    free(tokens);
    return most;
}

struct summary summary_make(const struct settings *settings, const struct run *run)
{
    struct summary summary = {
        .concurrency = run->concurrency,
        .most_in_flight = run->most_in_flight,
        .seconds = run->seconds,
        .client_seconds = run->client_seconds,
        .most_tokens_in_a_second = find_busiest_second(run),
    };
    for (const struct request *request = run->requests; request < run->requests + run->count; request++) {
        if (request->failure)
            count_failure(&summary, request->failure);
        else
            count_success(&summary, settings, request);
    }
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        number_list_sort(&summary.samples[metric]);
    return summary;
}

void summary_free(struct summary *summary)
{
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        free(summary->samples[metric].items);
    for (size_t i = 0; i < summary->failures.count; i++)
        free(summary->failures.items[i].reason);
    free(summary->failures.items);
}

double summary_percentile(const struct summary *summary, enum metric metric, double percent)
{
    const struct number_list *samples = &summary->samples[metric];
    if (samples->count == 0)
        return NAN;
    double place = percent / 100 * (double)(samples->count - 1);
    double below = samples->items[(size_t)place];
    return below + (samples->items[(size_t)ceil(place)] - below) * (place - floor(place));
}

double summary_mean(const struct summary *summary, enum metric metric)
{
    const struct number_list *samples = &summary->samples[metric];
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++)
        sum += samples->items[i];
    return samples->count ? sum / (double)samples->count : NAN;
}

double summary_deviation(const struct summary *summary, enum metric metric)
{
    const struct number_list *samples = &summary->samples[metric];
    double mean = summary_mean(summary, metric);
    double sum = 0;
    for (size_t i = 0; i < samples->count; i++)
        sum += (samples->items[i] - mean) * (samples->items[i] - mean);
    return samples->count ? sqrt(sum / (double)samples->count) : NAN;
}
