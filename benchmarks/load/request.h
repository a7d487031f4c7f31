/* One request of a run, and what became of it. Times are clock_seconds. */
#pragma once

#include "benchmarks/load/settings.h"

struct request {
    struct buffer body;
    double arrival; /* seconds into the run */

    double sent_at;
    double answered_at;             /* when its last choice came */
    struct number_list token_times; /* one for each event that carried output */
    int64_t input_tokens;           /* the server's count; until then the workload's, or 0 */
    int64_t output_tokens;
    int64_t cached_tokens;
    bool has_usage;
    struct buffer text;
    char *failure; /* NULL if it succeeded */
};

struct run {
    struct request *requests;
    size_t count;
    int32_t concurrency; /* 0 for no limit */

    double started_at;
    double seconds;
    double client_seconds; /* of CPU time */
    int32_t most_in_flight;
};
