/* One generation's tokens and text: what a request asks of the engine, and what it hears back. It knows
 * nothing of replicas, and holds all that is needed to go on after its shards are lost. Loop thread only. */
#pragma once

#include "coordinator/engine/adapter.h"
#include "coordinator/schedule/scheduler.h"
#include "coordinator/text/grammar/grammar.h"
#include "coordinator/text/stop.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/tools/thinking_budget.h"
#include "model/model_config.h"

enum {
    GENERATION_MAX_STOP_TOKENS = 256
};

struct beam_options {
    int32_t width;    /* 0 or 1 for no beam search */
    int32_t returned; /* the best so many, at most `width` */
    double length_penalty;
    bool early_stopping; /* as soon as `width` beams have ended */
};

/* All zeros after `continues_text` asks for nothing more. Lists are copied, and their ids are in range. */
struct generation_request {
    const int32_t *prompt;
    int32_t prompt_length;
    int32_t max_tokens; /* with the prompt, fits the context; 0 only reads the prompt */
    struct sampling sampling;
    uint64_t cache_salt;
    const struct stop_set *stops; /* must outlive the generation */
    bool ignore_end_tokens;
    bool skip_special_tokens;
    bool continues_text;

    struct span_list spans; /* within the prompt */

    int32_t min_tokens; /* before an end token, a stop token or a stop string may end it */
    const int32_t *stop_tokens;
    int32_t stop_token_count;
    bool keep_stop_token;            /* in the text */
    const struct token_bias *biases; /* those of one token add up */
    int32_t bias_count;
    const int32_t *allowed_tokens; /* an empty list allows all */
    int32_t allowed_token_count;
    const struct thinking_budget *thinking; /* NULL for no limit; not with beams or allowed tokens */
    struct grammar *grammar;                /* the generation keeps it alive */
    struct adapter *adapter; /* likewise. Its virtual tokens take positions, but no event counts them */

    bool scores_prompt;
    int32_t prompt_logprobs; /* how many top tokens to list for each token of the prompt */
    int32_t priority;        /* lower is served first */
    uint64_t fork_group;     /* 0, or a random number that the choices of one prompt have in common */
    /* NULL, or a generation that has not ended and was asked for the same but for its prompt, its limit and
     * its key. Its lists are not worked out again; and if it is of the same fork group, the two share one
     * prompt.
     */
    const struct generation *sibling;
    /* Beams are ranked by raw logprobs, so temperature and cuts do not apply. */
    struct beam_options beams;

    /* If the model has a forward-only task, only this, the prompt, `adapter`, `cache_salt` and `priority`
     * count. The prompt may then fill the context. */
    struct pooling_request pooling;
};

/* Refuses what is too long or cannot be combined. Any thread. */
bool generation_request_check(const struct generation_request *request,
                              const struct generation_config *config, struct error *error);

/* The memory that a generation holds from its start, beside its prompt and the vectors of a forward-only
 * task. */
size_t generation_request_bytes(const struct generation_request *request, int32_t vocabulary_size);

enum finish_reason {
    FINISH_NONE,
    FINISH_STOP,
    FINISH_LENGTH,
    FINISH_FAILED,      /* this generation alone */
    FINISH_REFUSED,     /* likewise, and asking again will not help */
    FINISH_UNAVAILABLE, /* the engine has stopped */
};

/* One per token, or one for a failure or for `max_tokens` 0. After any but FINISH_NONE, the generation is
 * gone, unless `more_beams`. A beam search tells only `searched` until it is over, and then each beam in
 * turn, best first. */
struct generation_event {
    enum finish_reason finish;
    const char *failure;
    const struct sample *sample; /* NULL if there is no token */
    bool hidden;                 /* the token is not part of the text */
    const char *text; /* whole characters that no stop string can take back; may lag behind the tokens */
    size_t text_length;
    const struct stop_string *stop_string; /* the one that ended it, if any */
    int32_t cached_tokens;
    double admitted_at; /* when its first step was planned, by `clock_seconds` */
    /* With `scores_prompt`, in the first event: one for each token of the prompt but its first. */
    const struct sample *prompt_samples;
    int32_t searched; /* unless 0, there is no other news: every beam has grown by so many tokens */
    int32_t beam;
    bool more_beams;
    /* A forward-only task has one event: a failure, or FINISH_STOP with these. */
    const float *vectors; /* [vector_count, task_config.outputs] */
    int32_t vector_count;
};

/* May cancel other generations, but not its own. */
typedef void (*generation_callback)(void *context, const struct generation_event *event);

struct engine;
struct generation;
struct replica;

/* The part of creating a generation that depends on the model's task. */
typedef void generation_preparer(struct generation *generation, const struct generation_request *request);
generation_preparer generation_prepare_sampling; /* sets up beams or token masks */
generation_preparer generation_prepare_pooling;  /* sets up the vectors of a forward-only task */

/* What all of an engine's generations share. */
struct generation_shared {
    const struct generation_config *config;
    const struct tokenizer *tokenizer; /* NULL gives tokens without text */
    int32_t vocabulary_size;           /* the model's */
    const struct model_config *model;  /* only `generation_prepare_pooling` reads it */
    generation_preparer *prepare;
    /* Takes a generation that has ended off the engine's lists, and destroys it. */
    void (*release)(struct generation *generation);
    uint64_t beam_searches; /* so far */
    struct buffer decoded;
    struct buffer released;
};

/* The engine's own record of a generation. */
struct placement {
    struct engine *engine;
    struct replica *replica; /* NULL while it is held */
    TAILQ_ENTRY(generation) all;
    uint64_t tokens_at_death; /* `token_count` when its shards last died */
    int32_t deaths;           /* of shards that were running it, since its last token */
    int32_t deaths_alone;     /* those in which they ran nothing else */
};

struct generation {
    struct sequence sequence;
    struct shared_prompt *prompt; /* that the sequence points to */
    struct placement placement;
    struct generation_shared *shared;
    struct adapter *adapter;     /* NULL for the base model */
    struct scheduler *scheduler; /* NULL unless it has entered one */
    uint64_t token_count;        /* sampled so far */
    int32_t min_tokens;
    bool only_reads;
    struct token_list end_tokens;  /* the model's, unless they are ignored, and the request's stop tokens */
    struct constraint *constraint; /* NULL without masks */
    struct beam_search *beams;     /* NULL without beams */

    bool keep_stop_token;
    bool skip_special_tokens;
    bool continues_text;
    struct detokenizer detokenizer;
    struct stop_scanner stops;
    generation_callback callback;
    void *context;
};

static inline bool end_tokens_have(const struct token_list *ends, int32_t token)
{
    for (size_t i = 0; i < ends->count; i++)
        if (ends->items[i] == token)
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
/* Whether a plan that is with the shards has rows of it. */
bool generation_is_in_flight(const struct generation *generation);

/* Takes the result of the scheduler's oldest plan. */
void generation_complete_step(struct scheduler *scheduler, const struct sample *samples);
void generation_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width);
/* Ends it with FINISH_FAILED, FINISH_REFUSED or FINISH_UNAVAILABLE. */
void generation_fail(struct generation *generation, enum finish_reason finish, const char *reason);
