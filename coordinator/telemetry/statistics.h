/* What the server has done since it started, as vLLM counts it: each choice of each prompt is a request.
 * Tokens count when they reach the coordinator, so a preemption or a replay counts none twice. */
#pragma once

#include "base/histogram.h"
#include "base/memory.h"
#include "coordinator/http/record.h"

enum outcome {
    OUTCOME_STOP,
    OUTCOME_LENGTH,
    OUTCOME_ABORT, /* its client left */
    OUTCOME_ERROR,
    OUTCOME_COUNT,
};

extern const char *const outcome_names[OUTCOME_COUNT];

/* One sequence's way through the server. Times are from `clock_seconds`, and 0 until they have come. */
struct course {
    double arrived_at;
    double queued_at;
    double admitted_at;
    double first_result_at;
    double last_result_at;
    int32_t prompt_tokens;
    int32_t cached_tokens;
    int32_t max_tokens;
    int32_t generated_tokens;
    bool comes_at_once; /* a beam, whose tokens are all told when the search is over */
};

enum {
    STATUS_CLASSES = 6
};

struct route_statistics {
    const char *path; /* the route's own, or "none" */
    const char *method;
    uint64_t by_status[STATUS_CLASSES]; /* by its first digit */
    struct histogram seconds;
};

struct statistics {
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t generated_tokens;
    uint64_t outcomes[OUTCOME_COUNT];

    struct histogram first_token_seconds;
    struct histogram token_gap_seconds;

    /* Of sequences that have finished. */
    struct histogram seconds_per_token;
    struct histogram whole_seconds;
    struct histogram queue_seconds;
    struct histogram prefill_seconds;
    struct histogram decode_seconds;
    struct histogram inference_seconds;
    struct histogram prompt_lengths;
    struct histogram computed_lengths;
    struct histogram output_lengths;
    struct histogram allowed_lengths;

    /* Of prompts whose choices have all finished. */
    struct histogram longest_outputs;
    struct histogram choice_counts;

    ARRAY(struct route_statistics) routes; /* no more than there are routes and methods */
};

void statistics_init(struct statistics *statistics);
void statistics_free(struct statistics *statistics);

/* The shards have answered for the sequence, with `tokens` new ones: 1, or 0 if it only reads its prompt. */
void statistics_add_result(struct statistics *statistics, struct course *course, int32_t tokens);
void statistics_end_sequence(struct statistics *statistics, const struct course *course,
                             enum outcome outcome);
void statistics_end_prompt(struct statistics *statistics, int32_t choices, int32_t longest_output);
void statistics_end_exchange(struct statistics *statistics, const struct http_record *record, int status,
                             double seconds);
