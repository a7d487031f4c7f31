/* A generation is one sequence (or one beam search) in the engine: what a request asks for, and the events
 * that it gets back. It knows nothing of replicas, and holds all that is needed to continue after its shards
 * are lost. Event loop only. */
#pragma once

#include "coordinator/engine/adapter.h"
#include "coordinator/engine/lookup.h"
#include "coordinator/schedule/scheduler.h"
#include "coordinator/text/bad_words.h"
#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/stop.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/thinking_budget.h"
#include "model/model_config.h"

enum {
    GENERATION_MAX_STOP_TOKENS = 256,
    BEAM_MAX_CANDIDATES = 20, /* for one beam: the width, and the end and stop tokens */
};

struct beam_options {
    int32_t width;    /* 0 or 1 for no beam search */
    int32_t returned; /* how many of the best beams are returned; at most `width` */
    double length_penalty;
    bool early_stopping; /* stop as soon as `width` beams have ended */
};

/* Zeros in the fields after `continues_text` turn their features off. Lists are copied, and their token ids
 * must be in range. */
struct generation_request {
    const int32_t *prompt;
    int32_t prompt_length;
    int32_t max_tokens; /* must fit the context with the prompt; 0 only reads the prompt */
    struct sampling sampling;
    uint64_t cache_salt;
    struct digest salt_digest;    /* the same in every process; zeros without a salt */
    const struct stop_set *stops; /* must outlive the generation */
    bool ignore_end_tokens;
    bool skip_special_tokens;
    bool continues_text;

    struct span_list spans; /* the prompt's positions that take rows from attachments */

    int32_t min_tokens; /* before an end token, a stop token or a stop string may end it */
    const int32_t *stop_tokens;
    int32_t stop_token_count;
    bool keep_stop_token;            /* keep the stop token in the text */
    const struct token_bias *biases; /* several biases of one token add up */
    int32_t bias_count;
    const int32_t *allowed_tokens; /* an empty list allows all */
    int32_t allowed_token_count;
    const struct thinking_budget *thinking; /* NULL for no limit; not with beams or allowed tokens */
    const struct bad_words *bad_words; /* NULL for none; the same goes for it. Must outlive the generation */
    struct grammar *grammar;           /* the generation holds a reference */
    /* The generation holds a reference. Its virtual tokens take positions, but no event counts them. */
    struct adapter *adapter;

    /* NULL, or [sampling.logprobs] the tokens to list in place of the likeliest. Must outlive the generation.
     */
    const int32_t *listed;
    /* NULL, or what an operator aborts it by. Must outlive the generation. */
    const char *request_id;
    bool is_trial; /* it only tries an adapter, so it also runs in a pause, and is never aborted */

    bool scores_prompt;
    int32_t prompt_logprobs; /* how many top tokens to list for each token of the prompt */
    int32_t priority;        /* lower is served first */
    uint64_t fork_group;     /* 0, or a random number that the choices of one prompt have in common */
    /* NULL, or a running generation whose request differs only in its prompt, its limit and its sampling key.
     * Its lists are copied and not computed again; and if it is of the same fork group, the two share one
     * prompt. */
    const struct generation *sibling;
    /* A text that the output will likely resemble, to draft from. It must outlive the generation. */
    const int32_t *prediction;
    int32_t prediction_length;
    /* Beams are ranked by raw logprobs, so temperature, top-k, top-p and min-p do not apply. */
    struct beam_options beams;

    /* NULL, or a function that prefetches the memory that the callback will use for the next token. */
    void (*prefetch)(const void *context);

    /* For a forward-only task, only this, the prompt, `adapter`, `cache_salt` and `priority` are used. The
     * prompt may then fill the context. */
    struct pooling_request pooling;
};

/* Refuses lists that are too long, and features that cannot be combined. Any thread may call it. */
bool generation_request_check(const struct generation_request *request,
                              const struct generation_config *config, struct error *error);

/* The memory that a generation holds from its start, beside its prompt and the vectors of a forward-only
 * task. */
size_t generation_request_bytes(const struct generation_request *request, int32_t vocabulary_size);

enum finish_reason {
    FINISH_NONE,
    FINISH_STOP,
    FINISH_LENGTH,
    FINISH_ABORTED,     /* by an operator. Its event has no token, only the text that was held back */
    FINISH_FAILED,      /* only this generation has failed */
    FINISH_REFUSED,     /* only this generation has failed, and a retry will not help */
    FINISH_UNAVAILABLE, /* the engine has stopped */
};

/* There is one event for each token, or a single one for a failure or for `max_tokens` 0. After any finish
 * but FINISH_NONE the generation has been freed, unless `more_beams`. A beam search reports only `searched`
 * until it is over, and then each beam in turn, best first. */
struct generation_event {
    enum finish_reason finish;
    const char *failure;
    const struct sample *sample; /* NULL if there is no token */
    const char *weight_version;  /* the label of the weights that made the token */
    bool hidden;                 /* the token is not part of the text */
    const char *text; /* whole characters that cannot be part of a stop string; may lag behind the tokens */
    size_t text_length;
    const struct stop_string *stop_string; /* the stop string that ended the generation, if any */
    int32_t cached_tokens;
    double admitted_at; /* when its first step was planned, by `clock_seconds` */
    /* With `scores_prompt`, in the first event: one for each token of the prompt but its first. */
    const struct sample *prompt_samples;
    int32_t searched; /* if not 0, the event says only that every beam has grown by this many tokens */
    int32_t beam;
    bool more_beams;
    /* A forward-only task has one event: a failure, or FINISH_STOP with these. */
    const float *vectors; /* [vector_count, task_config.outputs] */
    int32_t vector_count;
};

/* A callback may cancel other generations, but not its own. */
typedef void (*generation_callback)(void *context, const struct generation_event *event);

struct engine;
struct generation;
struct replica;

/* The part of creating a generation that depends on the model's task. */
typedef void generation_preparer(struct generation *generation, const struct generation_request *request);
generation_preparer generation_prepare_sampling; /* sets up beams or token masks */
generation_preparer generation_prepare_pooling;  /* sets up the vectors of a forward-only task */

/* All zeros drafts nothing. */
struct speculation_options {
    int32_t depth;       /* the most drafted tokens that a step verifies for a sequence */
    int32_t least_match; /* the fewest tokens that a lookup must match */
};

/* What all of an engine's generations share. */
struct generation_shared {
    const struct generation_config *config;
    const struct tokenizer *tokenizer; /* NULL gives tokens without text */
    int32_t vocabulary_size;           /* the model's */
    const struct model_config *model;  /* only `generation_prepare_pooling` reads it */
    generation_preparer *prepare;
    /* Takes a finished generation off the engine's lists, and destroys it. */
    void (*release)(struct generation *generation);
    uint64_t beam_searches; /* so far */
    char *weight_version;
    struct speculation_options speculation;
    struct constraint *scout; /* see `constraint_look_ahead` */
    struct buffer decoded;
    struct buffer released;
};

void generation_shared_free(struct generation_shared *shared);

/* The engine's own record of a generation. */
struct placement {
    struct engine *engine;
    struct replica *replica; /* NULL while the generation is held */
    TAILQ_ENTRY(generation) all;
    uint64_t tokens_at_death; /* `token_count` when its shards last died */
    int32_t deaths;           /* of replicas that were running it, since its last token */
    int32_t deaths_alone;     /* how many of those deaths happened while it ran alone */
    const char *request_id;   /* these two as in the request */
    bool is_trial;
    bool is_to_be_aborted;
};

struct generation {
    struct sequence sequence;
    struct shared_prompt *prompt; /* that the sequence points to */
    struct placement placement;
    struct generation_shared *shared;
    struct adapter *adapter;     /* NULL for the base model */
    struct scheduler *scheduler; /* NULL unless it has entered one */
    uint64_t token_count;        /* sampled so far */
    int32_t scores_wanted;       /* `scores_left` at its start */
    int32_t min_tokens;
    bool only_reads;
    /* The model's end tokens, unless they are ignored, and the request's stop tokens. */
    struct token_list end_tokens;
    struct constraint *constraint; /* NULL without masks */
    struct beam_search *beams;     /* NULL without beams */
    struct guesser *guesser;       /* NULL without drafts */

    bool keep_stop_token;
    bool skip_special_tokens;
    bool continues_text;
    struct detokenizer detokenizer;
    struct stop_scanner stops;
    generation_callback callback;
    void (*prefetch)(const void *context);
    void *context;
};

static inline bool token_list_has(const struct token_list *list, int32_t token)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] == token)
            return true;
    return false;
}

struct generation *generation_create(struct generation_shared *shared,
                                     const struct generation_request *request, generation_callback callback,
                                     void *context);
/* Leaves its scheduler, if it has one. No event follows. */
void generation_destroy(struct generation *generation);

/* A generation may leave a scheduler at any time and enter another, with no effect on its output. */
void generation_enter(struct generation *generation, struct scheduler *scheduler);
void generation_leave(struct generation *generation);
/* Whether any scheduler has ever admitted it. */
bool generation_has_started(const struct generation *generation);
/* Whether a plan that the shards have not yet answered has rows of the generation. */
bool generation_is_in_flight(const struct generation *generation);

/* Takes the result of the scheduler's oldest plan. */
void generation_complete_step(struct scheduler *scheduler, const struct sample *samples);
void generation_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width);
/* Ends it with FINISH_FAILED, FINISH_REFUSED or FINISH_UNAVAILABLE. */
void generation_fail(struct generation *generation, enum finish_reason finish, const char *reason);
/* Ends it with FINISH_ABORTED. A forward-only task has nothing to give, and fails. */
void generation_abort(struct generation *generation);
/* For a generation that is on no scheduler, when the weights have changed: drops the results that it has not
 * yet reported, which are its beams and the scores of a part of its prompt. */
void generation_drop_unreported(struct generation *generation);
