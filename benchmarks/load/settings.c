#include "benchmarks/load/settings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MOST_STREAMS 100000

const struct metric_name metric_names[METRIC_COUNT] = {
    {"ttft", "TTFT", "Time to first token"},
    {"tpot", "TPOT", "Time per output token"},
    {"itl", "ITL", "Inter-token latency"},
    {"e2el", "E2EL", "End-to-end latency"},
};

static int compare_numbers(const void *first, const void *second)
{
    double left = *(const double *)first;
    double right = *(const double *)second;
    return (left > right) - (left < right);
}

void number_list_sort(struct number_list *list)
{
    if (list->count > 0)
        qsort(list->items, list->count, sizeof *list->items, compare_numbers);
}

/* METRIC_COUNT if there is none of that name. */
static enum metric find_metric(const char *name, size_t length)
{
    enum metric metric = 0;
    while (metric < METRIC_COUNT && (strlen(metric_names[metric].key) != length ||
                                     memcmp(name, metric_names[metric].key, length) != 0))
        metric++;
    return metric;
}

static bool parse_metrics(struct settings *settings, const char *text, struct error *error)
{
    for (const char *word = text; *word; word += strspn(word, ", ")) {
        size_t length = strcspn(word, ", ");
        enum metric metric = find_metric(word, length);
        if (metric == METRIC_COUNT)
            return FAIL(error, "--percentile-metrics has \"%.*s\"; the metrics are ttft, tpot, itl and e2el",
                        (int)length, word);
        settings->reported[metric] = true;
        word += length;
    }
    return true;
}

/* Appends numbers that commas or spaces separate, each once. */
static bool parse_numbers(const char *text, double lowest, double highest, bool whole,
                          struct number_list *list)
{
    do {
        char *end;
        double value = strtod(text, &end);
        if (end == text || !(value >= lowest && value <= highest) || (whole && value != floor(value)) ||
            !strchr(", ", *end))
            return false;
        bool known = false;
        for (size_t i = 0; i < list->count; i++)
            known |= list->items[i] == value;
        if (!known)
            ARRAY_PUSH(list, value);
        text = end + strspn(end, ", ");
    } while (*text);
    number_list_sort(list);
    return true;
}

static bool parse_goodput(struct settings *settings, struct name_list limits, struct error *error)
{
    settings->has_goodput = limits.count > 0;
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++)
        settings->goodput_limits[metric] = INFINITY;
    for (int32_t i = 0; i < limits.count; i++) {
        const char *text = limits.items[i];
        size_t length = strcspn(text, ":");
        enum metric metric = find_metric(text, length);
        const char *number = text + length + (text[length] != '\0');
        char *end;
        double limit = strtod(number, &end);
        if (metric == METRIC_COUNT || metric == METRIC_ITL || end == number || *end || !(limit >= 0))
            return FAIL(
                error,
                "--goodput has \"%s\"; each limit is ttft, tpot or e2el, a colon and milliseconds, as "
                "in --goodput ttft:500 tpot:50",
                text);
        settings->goodput_limits[metric] = limit;
    }
    return true;
}

static bool parse_metadata(struct settings *settings, struct name_list pairs, struct error *error)
{
    settings->metadata = cJSON_CreateObject();
    for (int32_t i = 0; i < pairs.count; i++) {
        size_t length = strcspn(pairs.items[i], "=");
        if (length == 0 || !pairs.items[i][length])
            return FAIL(error, "--metadata has \"%s\"; each item must be KEY=VALUE", pairs.items[i]);
        char *key = memory_duplicate_string(pairs.items[i]);
        key[length] = '\0';
        cJSON_AddStringToObject(settings->metadata, key, key + length + 1);
        free(key);
    }
    return true;
}

static bool parse_body(struct settings *settings, struct error *error)
{
    const struct bench_options *options = settings->options;
    const char *extra = options->extra_body ? options->extra_body : "{}";
    settings->body = json_parse(extra, strlen(extra), error);
    if (!cJSON_IsObject(settings->body))
        return FAIL(error, "--extra-body is \"%s\"; it must be a JSON object, such as '{\"seed\": 1}'",
                    extra);

    const struct bench_sampling *sampling = &options->sampling;
    const char *const fields[][3] = {
        {"temperature", "temperature", sampling->temperature},
        {"top-p", "top_p", sampling->top_p},
        {"top-k", "top_k", sampling->top_k},
        {"min-p", "min_p", sampling->min_p},
        {"frequency-penalty", "frequency_penalty", sampling->frequency_penalty},
        {"presence-penalty", "presence_penalty", sampling->presence_penalty},
        {"repetition-penalty", "repetition_penalty", sampling->repetition_penalty},
        {"logprobs", settings->chat ? "top_logprobs" : "logprobs", sampling->logprobs},
    };
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const char *text = fields[i][2];
        if (!text || cJSON_GetObjectItemCaseSensitive(settings->body, fields[i][1]))
            continue;
        char *end;
        double value = strtod(text, &end);
        if (end == text || *end || !isfinite(value))
            return FAIL(error, "--%s is \"%s\"; it must be a number", fields[i][0], text);
        cJSON_AddNumberToObject(settings->body, fields[i][1], value);
    }
    if (settings->chat && sampling->logprobs && !cJSON_GetObjectItemCaseSensitive(settings->body, "logprobs"))
        cJSON_AddTrueToObject(settings->body, "logprobs");
    return true;
}

static bool check_combinations(const struct bench_options *options, struct error *error)
{
    bool from_file = options->dataset == BENCH_SHAREGPT || options->dataset == BENCH_CUSTOM;
    if (from_file && !options->dataset_path)
        return FAIL(error, "this --dataset-name reads a file; name it with --dataset-path");
    if (!from_file && options->dataset_path)
        return FAIL(error, "--dataset-path needs the file's format: --dataset-name sharegpt or custom");
    if (from_file && options->input_tokens)
        return FAIL(error, "--input-len applies to generated prompts, and those of a file are sent whole; "
                           "leave it out");
    if (options->sweep.count && options->concurrency)
        return FAIL(error, "--sweep sets the concurrency of each point; leave --max-concurrency out");
    if (options->report_name && !options->sweep.count)
        return FAIL(error, "--report is written by a sweep; add one, such as --sweep 1,4,16");
    bool ramps = options->ramp != BENCH_RAMP_NONE;
    if (ramps != (options->ramp_start_rate > 0) || ramps != (options->ramp_end_rate > 0) ||
        (ramps && isfinite(options->request_rate)))
        return FAIL(error,
                    "--ramp-up-strategy, --ramp-up-start-rps and --ramp-up-end-rps go together, in place "
                    "of --request-rate");
    return true;
}

bool settings_parse(struct settings *settings, const struct bench_options *options, struct error *error)
{
    *settings = (struct settings){
        .options = options,
        .chat = options->backend == BENCH_BACKEND_CHAT ||
                (options->backend == BENCH_BACKEND_AUTO && options->endpoint &&
                 strstr(options->endpoint, "chat/completions")),
    };
    if (!parse_numbers(options->percentiles, 0, 100, false, &settings->percentiles))
        return FAIL(error,
                    "--metric-percentiles is \"%s\"; it must list numbers from 0 to 100, as in 50,90,99",
                    options->percentiles);
    for (int32_t i = 0; i < options->sweep.count; i++)
        if (!parse_numbers(options->sweep.items[i], 1, MOST_STREAMS, true, &settings->sweep))
            return FAIL(error, "--sweep has \"%s\"; it must list integers from 1 to %d, as in 1,4,16",
                        options->sweep.items[i], MOST_STREAMS);
    return check_combinations(options, error) &&
           parse_metrics(settings, options->percentile_metrics, error) &&
           parse_goodput(settings, options->goodput, error) &&
           parse_metadata(settings, options->metadata, error) && parse_body(settings, error);
}

void settings_free(struct settings *settings)
{
    free(settings->percentiles.items);
    free(settings->sweep.items);
    cJSON_Delete(settings->body);
    cJSON_Delete(settings->metadata);
}
