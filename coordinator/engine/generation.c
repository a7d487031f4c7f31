#include "coordinator/engine/generation.h"

#include <stdlib.h>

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
