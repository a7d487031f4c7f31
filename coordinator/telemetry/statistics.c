#include "coordinator/telemetry/statistics.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "coordinator/http/server.h"

const char *const outcome_names[OUTCOME_COUNT] = {"stop", "length", "abort", "error"};

/* vLLM's buckets. The rest of each list is zeros. */
typedef double bound_list[HISTOGRAM_MAX_BOUNDS + 1];
static const bound_list first_token_bounds = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                              0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                              20,    40,    80,   160,  640,  2560};
static const bound_list gap_bounds = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                      0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
static const bound_list phase_bounds = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                        30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
static const bound_list length_bounds = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3, 2e3, 5e3,
                                         1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 2e6, 5e6, 1e7, 2e7, 5e7};
static const bound_list choice_bounds = {1, 2, 5, 10, 20};
static const bound_list exchange_bounds = {0.1, 0.5, 1};

void statistics_init(struct statistics *statistics)
{
    *statistics = (struct statistics){
        .first_token_seconds.bounds = first_token_bounds,
        .token_gap_seconds.bounds = gap_bounds,
        .seconds_per_token.bounds = gap_bounds,
        .whole_seconds.bounds = phase_bounds,
        .queue_seconds.bounds = phase_bounds,
        .prefill_seconds.bounds = phase_bounds,
        .decode_seconds.bounds = phase_bounds,
        .inference_seconds.bounds = phase_bounds,
        .prompt_lengths.bounds = length_bounds,
        .computed_lengths.bounds = length_bounds,
        .output_lengths.bounds = length_bounds,
        .allowed_lengths.bounds = length_bounds,
        .longest_outputs.bounds = length_bounds,
        .choice_counts.bounds = choice_bounds,
    };
}

void statistics_free(struct statistics *statistics)
{
    free(statistics->routes.items);
}

void statistics_add_result(struct statistics *statistics, struct course *course, int32_t tokens)
{
    double now = clock_seconds();
    if (course->first_result_at == 0) {
        course->first_result_at = now;
        statistics->prompt_tokens += (uint64_t)course->prompt_tokens;
        statistics->cached_tokens += (uint64_t)course->cached_tokens;
        histogram_add(&statistics->first_token_seconds, now - course->arrived_at);
    } else if (!course->comes_at_once) {
        histogram_add(&statistics->token_gap_seconds, now - course->last_result_at);
    }
    course->last_result_at = now;
    course->generated_tokens += tokens;
    statistics->generated_tokens += (uint64_t)tokens;
}

void statistics_end_sequence(struct statistics *statistics, const struct course *course, enum outcome outcome)
{
    statistics->outcomes[outcome]++;
    if (outcome != OUTCOME_STOP && outcome != OUTCOME_LENGTH)
        return;
    double decoding = course->last_result_at - course->first_result_at;
    histogram_add(&statistics->whole_seconds, course->last_result_at - course->arrived_at);
    histogram_add(&statistics->queue_seconds, course->admitted_at - course->queued_at);
    histogram_add(&statistics->prefill_seconds, course->first_result_at - course->admitted_at);
    histogram_add(&statistics->decode_seconds, decoding);
    histogram_add(&statistics->inference_seconds, course->last_result_at - course->admitted_at);
    if (course->generated_tokens > 0 && !course->comes_at_once)
        histogram_add(&statistics->seconds_per_token, decoding / MAX(course->generated_tokens - 1, 1));
    histogram_add(&statistics->prompt_lengths, course->prompt_tokens);
    histogram_add(&statistics->computed_lengths, course->prompt_tokens - course->cached_tokens);
    histogram_add(&statistics->output_lengths, course->generated_tokens);
    if (course->generated_tokens > 0)
        histogram_add(&statistics->allowed_lengths, course->max_tokens);
}

void statistics_end_prompt(struct statistics *statistics, int32_t choices, int32_t longest_output)
{
    histogram_add(&statistics->choice_counts, choices);
    histogram_add(&statistics->longest_outputs, longest_output);
}

static struct route_statistics *find_route(struct statistics *statistics, const char *path,
                                           const char *method)
{
    for (size_t i = 0; i < statistics->routes.count; i++) {
        struct route_statistics *route = &statistics->routes.items[i];
        if (strcmp(route->path, path) == 0 && strcmp(route->method, method) == 0)
            return route;
    }
    ARRAY_PUSH(&statistics->routes,
               (struct route_statistics){.path = path, .method = method, .seconds.bounds = exchange_bounds});
    return &statistics->routes.items[statistics->routes.count - 1];
}

void statistics_end_exchange(struct statistics *statistics, const struct http_record *record, int status,
                             double seconds)
{
    struct route_statistics *route =
        find_route(statistics, record->route ? record->route->path : "none", record->method);
    route->by_status[MIN(status / 100, STATUS_CLASSES - 1)]++;
    histogram_add(&route->seconds, seconds);
}
