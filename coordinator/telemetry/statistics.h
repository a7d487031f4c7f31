/* The server's counters and histograms since it started. As in vLLM, each choice of each prompt counts as a
 * request. Tokens are counted when they reach the coordinator, so a preemption or a replay counts none
 * twice. */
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

/* The timeline and token counts of one sequence. Times are from `clock_seconds`, and 0 until the event
 * happens. */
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
    bool comes_at_once; /* a beam, whose tokens are all reported when the search is over */
};

enum {
    STATUS_CLASSES = 6
};

struct route_statistics {
    const char *path; /* the route's pattern, or "none" */
    const char *method;
    uint64_t by_status[STATUS_CLASSES]; /* indexed by the status's first digit */
    struct histogram seconds;
};

struct statistics {
    uint64_t prompt_tokens;
    uint64_t cached_tokens;
    uint64_t generated_tokens;
    uint64_t outcomes[OUTCOME_COUNT];

    struct histogram first_token_seconds;
    struct histogram token_gap_seconds;

    /* These histograms count finished sequences. */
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

    /* These count prompts whose choices have all finished. */
    struct histogram longest_outputs;
    struct histogram choice_counts;

    ARRAY(struct route_statistics) routes; /* at most one for each route and method */
};

void statistics_init(struct statistics *statistics);
void statistics_free(struct statistics *statistics);

/* Records a result for the sequence. `tokens` is how many it brought: 1, or 0 if the sequence only reads its
 * prompt. */
void statistics_add_result(struct statistics *statistics, struct course *course, int32_t tokens);
void statistics_end_sequence(struct statistics *statistics, const struct course *course,
                             enum outcome outcome);
void statistics_end_prompt(struct statistics *statistics, int32_t choices, int32_t longest_output);
void statistics_end_exchange(struct statistics *statistics, const struct http_record *record, int status,
                             double seconds);
