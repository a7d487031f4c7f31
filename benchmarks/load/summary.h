/* The figures of one run. Tokens and latencies are those of the requests that succeeded; the duration is the
 * whole run's, so failures lower every rate. */
#pragma once

#include "benchmarks/load/request.h"

struct failure_count {
    char *reason;
    size_t count;
};

/* The server's own counts of speculative decoding, for all of its clients. */
struct draft_counts {
    double drafts;
    double tokens;
    double accepted;
};

struct summary {
    int32_t concurrency;
    int32_t most_in_flight;
    double seconds;
    double client_seconds;
    size_t completed;
    size_t failed;
    size_t good;          /* requests that met every --goodput limit */
    size_t without_usage; /* requests whose reply had no usage, so that its events were counted as tokens */
    int64_t input_tokens;
    int64_t output_tokens;
    int64_t cached_tokens;
    int64_t most_tokens_in_a_second;
    struct draft_counts drafted;              /* during the run; all zeros if the server does not say */
    struct number_list samples[METRIC_COUNT]; /* milliseconds, ascending */
    ARRAY(struct failure_count) failures;     /* the commonest first */
};

struct summary summary_make(const struct settings *settings, const struct run *run);
void summary_free(struct summary *summary);

/* Each is NaN where there are no samples. Percentiles interpolate, as NumPy's do. */
double summary_percentile(const struct summary *summary, enum metric metric, double percent);
double summary_mean(const struct summary *summary, enum metric metric);
double summary_deviation(const struct summary *summary, enum metric metric);

/* In percent. */
static inline double summary_acceptance_rate(const struct summary *summary)
{
    return 100 * summary->drafted.accepted / summary->drafted.tokens;
}

/* The tokens that a step with a draft gave its sequence. */
static inline double summary_acceptance_length(const struct summary *summary)
{
    return 1 + summary->drafted.accepted / summary->drafted.drafts;
}

static inline double summary_rate(const struct summary *summary, int64_t count)
{
    return (double)count / summary->seconds;
}
