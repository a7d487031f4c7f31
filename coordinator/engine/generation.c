#include "coordinator/engine/generation.h"

#include <stdlib.h>

static bool check_beams(const struct generation_request *request, const struct generation_config *config,
                        struct error *error)
{
    int32_t ends = request->stop_token_count + (request->ignore_end_tokens ? 0 : config->end_token_count);
    if (request->beams.width > SAMPLING_MAX_LOGPROBS - ends)
        return FAIL(error,
                    "a beam search of width %d is too wide; the width and the %d end and stop tokens may add "
                    "up to %d",
                    request->beams.width, ends, SAMPLING_MAX_LOGPROBS);
    if (request->beams.returned < 1 || request->beams.returned > request->beams.width)
        return FAIL(error, "a beam search of width %d cannot return %d choices; lower n",
                    request->beams.width, request->beams.returned);
    const char *conflict = sampling_penalizes(request->sampling)
                               ? "a repetition, presence or frequency penalty"
                           : request->bias_count > 0          ? "logit_bias"
                           : request->allowed_token_count > 0 ? "allowed_token_ids"
                           : request->grammar                 ? "structured output"
                           : request->scores_prompt           ? "prompt logprobs"
                           : request->max_tokens == 0         ? "max_tokens 0"
                                                              : NULL;
    return !conflict ||
           FAIL(error, "beam search cannot be combined with %s; leave one of them out", conflict);
}

bool generation_request_check(const struct generation_request *request,
                              const struct generation_config *config, struct error *error)
{
    if (request->bias_count > SAMPLING_MAX_BIASES)
        return FAIL(error, "logit_bias has %d entries; the limit is %d", request->bias_count,
                    SAMPLING_MAX_BIASES);
    if (request->stop_token_count > GENERATION_MAX_STOP_TOKENS)
        return FAIL(error, "stop_token_ids has %d entries; the limit is %d", request->stop_token_count,
                    GENERATION_MAX_STOP_TOKENS);
    if (request->min_tokens > request->max_tokens)
        return FAIL(error, "min_tokens is %d, but at most %d tokens may be generated; lower it",
                    request->min_tokens, request->max_tokens);
    if (request->grammar && request->allowed_token_count > 0)
        return FAIL(error,
                    "allowed_token_ids cannot be combined with structured output; leave one of them out");
    return request->beams.width <= 1 || check_beams(request, config, error);
}

struct generation *generation_create(struct generation_shared *shared,
                                     const struct generation_request *request, generation_callback callback,
                                     void *context)
{
    size_t length = (size_t)request->prompt_length;
    struct generation *generation = memory_new(1, sizeof *generation);
    *generation = (struct generation){
        .sequence = {.tokens = {memory_duplicate(request->prompt, length, sizeof(int32_t)), length, length},
                     .max_length = request->prompt_length + request->max_tokens,
                     .sampling = request->sampling,
                     .cache_salt = request->cache_salt},
        .shared = shared,
        .ignore_end_tokens = request->ignore_end_tokens,
        .skip_special_tokens = request->skip_special_tokens,
        .callback = callback,
        .context = context,
    };
    if (shared->tokenizer)
        detokenizer_init(&generation->detokenizer, shared->tokenizer, request->skip_special_tokens,
                         request->continues_text);
    stop_scanner_init(&generation->stops, request->stops);
    return generation;
}

void generation_destroy(struct generation *generation)
{
    generation_leave(generation);
    detokenizer_free(&generation->detokenizer);
    stop_scanner_free(&generation->stops);
    free(generation->sequence.tokens.items);
    free(generation);
}

void generation_enter(struct generation *generation, struct scheduler *scheduler)
{
    generation->scheduler = scheduler;
    scheduler_add(scheduler, &generation->sequence);
}

void generation_leave(struct generation *generation)
{
    if (generation->scheduler)
        scheduler_remove(generation->scheduler, &generation->sequence);
    generation->scheduler = NULL;
}

bool generation_is_in_flight(const struct generation *generation)
{
    return generation->scheduler && scheduler_is_in_flight(generation->scheduler, &generation->sequence);
}

static void announce(struct generation *generation, const struct generation_event *event)
{
    generation_callback callback = generation->callback;
    void *context = generation->context;
    if (event->finish != FINISH_NONE)
        generation->shared->release(generation);
    callback(context, event);
}

void generation_fail(struct generation *generation, enum finish_reason finish, const char *reason)
{
    announce(generation, &(struct generation_event){.finish = finish, .failure = reason});
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    struct generation *generation = (struct generation *)sequence;
    struct generation_shared *shared = generation->shared;
    const struct tokenizer *tokenizer = shared->tokenizer;
    int32_t token = sample->chosen.token;
    if (token == SAMPLE_NOT_A_NUMBER) {
        generation_fail(
            generation, FINISH_FAILED,
            "the model's logits are not finite; its weights are damaged, or it needs a wider --dtype");
        return;
    }

    generation->token_count++;
    bool ends = !generation->ignore_end_tokens && generation_config_is_end_token(shared->config, token);
    struct generation_event event = {
        .finish = ends                                                      ? FINISH_STOP
                  : (int32_t)sequence->tokens.count == sequence->max_length ? FINISH_LENGTH
                                                                            : FINISH_NONE,
        .sample = sample,
        .hidden =
            ends || (tokenizer && generation->skip_special_tokens && tokenizer_is_special(tokenizer, token)),
        .cached_tokens = sequence->cached_tokens,
    };
    buffer_truncate(&shared->decoded, 0);
    buffer_truncate(&shared->released, 0);
    if (tokenizer && !ends)
        detokenizer_push(&generation->detokenizer, token, &shared->decoded);
    if (tokenizer && event.finish != FINISH_NONE)
        detokenizer_finish(&generation->detokenizer, &shared->decoded);
    if (stop_scanner_feed(&generation->stops, shared->decoded.data, shared->decoded.length,
                          &shared->released))
        event.finish = FINISH_STOP;
    else if (event.finish != FINISH_NONE)
        stop_scanner_flush(&generation->stops, &shared->released);
    event.text = buffer_text(&shared->released);
    event.text_length = shared->released.length;
    announce(generation, &event);
}

void generation_complete_step(struct scheduler *scheduler, const struct sample *samples)
{
    scheduler_complete(scheduler, samples, on_token);
}
