#include "coordinator/engine/generation.h"

#include <math.h>
#include <openssl/sha.h>
#include <stdlib.h>

#include "base/prefetch.h"
#include "coordinator/engine/beams.h"
#include "coordinator/engine/constraint.h"
#include "coordinator/engine/guesser.h"
#include "coordinator/schedule/samples.h"

static const char NOT_FINITE[] =
    "the model's logits are not finite; its weights are damaged, or it needs a wider --dtype";

/* A beam search reports its growth after this many steps. */
#define STEPS_PER_NEWS 16

/* One copy for all the choices of a prompt. */
struct shared_prompt {
    int32_t holders;
    struct span_list spans;
    struct lookup_shared lookup;
    int32_t tokens[];
};

void generation_shared_free(struct generation_shared *shared)
{
    constraint_destroy(shared->scout);
    free(shared->weight_version);
    buffer_free(&shared->decoded);
    buffer_free(&shared->released);
}

static bool check_beams(const struct generation_request *request, const struct generation_config *config,
                        struct error *error)
{
    int32_t ends = request->stop_token_count + (request->ignore_end_tokens ? 0 : config->end_token_count);
    if (request->beams.width > BEAM_MAX_CANDIDATES - ends)
        return FAIL(error,
                    "a beam search of width %d is too wide; the width and the %d end and stop tokens may add "
                    "up to %d",
                    request->beams.width, ends, BEAM_MAX_CANDIDATES);
    if (request->beams.returned < 1 || request->beams.returned > request->beams.width)
        return FAIL(error, "a beam search of width %d cannot return %d choices; lower n",
                    request->beams.width, request->beams.returned);
    const char *conflict = sampling_penalizes(request->sampling)
                               ? "a repetition, presence or frequency penalty"
                           : request->bias_count > 0          ? "logit_bias"
                           : request->allowed_token_count > 0 ? "allowed_token_ids"
                           : request->grammar                 ? "structured output"
                           : request->listed                  ? "logprob_token_ids"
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

size_t generation_request_bytes(const struct generation_request *request, int32_t vocabulary_size)
{
    size_t longest_stop = 0;
    for (size_t i = 0; request->stops && i < request->stops->strings.count; i++)
        longest_stop = MAX(longest_stop, request->stops->strings.items[i].length);
    size_t stops = longest_stop + (request->stops ? request->stops->strings.count * sizeof(size_t) : 0);
    return sizeof(struct generation) + stops + request->bias_count * sizeof *request->biases +
           request->stop_token_count * sizeof *request->stop_tokens +
           (request->scores_prompt ? request->prompt_length * samples_bytes(request->prompt_logprobs) : 0) +
           constraint_bytes(request, vocabulary_size);
}

static int by_token(const void *left, const void *right)
{
    return ((const struct token_bias *)left)->token - ((const struct token_bias *)right)->token;
}

static void set_biases(struct sequence *sequence, const struct generation_request *request)
{
    if (request->bias_count == 0)
        return;
    if (request->sibling) {
        const struct sequence *alike = &request->sibling->sequence;
        sequence->request.biases = memory_duplicate(alike->request.biases, (size_t)alike->request.bias_count,
                                                    sizeof *alike->request.biases);
        sequence->request.bias_count = alike->request.bias_count;
        return;
    }
    struct token_bias *biases =
        memory_duplicate(request->biases, (size_t)request->bias_count, sizeof *biases);
    qsort(biases, (size_t)request->bias_count, sizeof *biases, by_token);
    int32_t count = 1;
    for (int32_t i = 1; i < request->bias_count; i++) {
        if (biases[i].token == biases[count - 1].token)
            biases[count - 1].bias += biases[i].bias;
        else
            biases[count++] = biases[i];
    }
    sequence->request.biases = biases;
    sequence->request.bias_count = count;
}

/* A prompt adapter's rows come first. They are given the id of the prompt's first token, so that penalties
 * see no other token. */
static struct shared_prompt *hold_prompt(const struct generation_request *request)
{
    if (request->sibling && request->fork_group &&
        request->sibling->sequence.request.fork_group == request->fork_group) {
        request->sibling->prompt->holders++;
        return request->sibling->prompt;
    }
    int32_t virtual_tokens = adapter_virtual_tokens(request->adapter);
    int32_t length = virtual_tokens + request->prompt_length;
    struct shared_prompt *prompt = memory_new(1, sizeof *prompt + length * sizeof *prompt->tokens);
    prompt->holders = 1;
    prompt->lookup = (struct lookup_shared){.prediction = request->prediction,
                                            .prediction_length = request->prediction_length};
    for (int32_t i = 0; i < length; i++)
        prompt->tokens[i] = request->prompt[MAX(i - virtual_tokens, 0)];
    ARRAY(struct span) spans = {0};
    if (virtual_tokens > 0)
        ARRAY_PUSH(&spans, (struct span){0, request->adapter->rows});
    for (int32_t i = 0; i < request->spans.count; i++) {
        ARRAY_PUSH(&spans, request->spans.items[i]);
        spans.items[spans.count - 1].first_position += virtual_tokens;
    }
    prompt->spans = span_list_copy((struct span_list){spans.items, (int32_t)spans.count});
    free(spans.items);
    return prompt;
}

static void release_prompt(struct shared_prompt *prompt)
{
    if (--prompt->holders > 0)
        return;
    span_list_free(prompt->spans);
    lookup_shared_free(&prompt->lookup);
    free(prompt);
}

static struct digest scope_of(const struct generation_request *request)
{
    struct digest scope = request->salt_digest;
    if (!request->adapter)
        return scope;
    struct {
        struct digest salt;
        uint64_t adapter;
    } both = {scope, request->adapter->fingerprint};
    SHA256((const uint8_t *)&both, sizeof both, scope.bytes);
    return scope;
}

static void set_sequence(struct generation *generation, const struct generation_request *request)
{
    int32_t length = adapter_virtual_tokens(request->adapter) + request->prompt_length;
    generation->sequence = (struct sequence){
        .owner = generation,
        .request.prompt = generation->prompt->tokens,
        .request.prompt_length = length,
        .request.spans = generation->prompt->spans,
        /* Reading a prompt draws one token, and drops it. */
        .request.max_length = length + MAX(request->max_tokens, 1),
        .request.sampling = request->sampling,
        .request.listed = request->listed,
        .request.prompt_samples =
            request->scores_prompt ? samples_create((size_t)length - 1, request->prompt_logprobs) : NULL,
        .progress.scores_left = request->scores_prompt ? request->prompt_length - 1 : 0,
        .request.prompt_logprobs = request->prompt_logprobs,
        .request.cache_salt = request->cache_salt,
        .request.cache_scope = scope_of(request),
        .request.adapter = request->adapter ? request->adapter->key : 0,
        .request.fork_group = request->fork_group,
        .request.priority = request->priority,
    };
    set_biases(&generation->sequence, request);
}

/* The sequence's last vector takes the place of the one token that reading a prompt samples. */
void generation_prepare_pooling(struct generation *generation, const struct generation_request *request)
{
    struct sequence *sequence = &generation->sequence;
    const struct model_config *model = generation->shared->model;
    int32_t length = request->prompt_length;
    sequence->request.pooling = sequence_pooling_create(model, &request->pooling, request->prompt, &length);
    sequence->request.prompt_length = length;
    sequence->request.max_length = sequence->request.prompt_length + 1;
    sequence->progress.scores_left = sequence->request.pooling->count - 1;
    sequence->request.fork_group = 0;
}

void generation_prepare_sampling(struct generation *generation, const struct generation_request *request)
{
    if (request->beams.width > 1)
        generation->beams = beam_search_create(generation, request);
    else
        generation->constraint = constraint_create(generation, request);
    generation->guesser = guesser_create(generation, &generation->prompt->lookup);
}

/* A grammar ends on the model's end tokens, so they are not ignored under one. */
static void set_end_tokens(struct generation *generation, const struct generation_request *request)
{
    const struct generation_shared *shared = generation->shared;
    bool ignored = request->ignore_end_tokens && !request->grammar;
    for (int32_t i = 0; !ignored && i < shared->config->end_token_count; i++)
        ARRAY_PUSH(&generation->end_tokens, shared->config->end_tokens[i]);
    for (int32_t i = 0; i < request->stop_token_count; i++)
        ARRAY_PUSH(&generation->end_tokens, request->stop_tokens[i]);
}

static void start_text(struct generation *generation, const struct stop_set *stops)
{
    if (generation->shared->tokenizer)
        detokenizer_init(&generation->detokenizer, generation->shared->tokenizer,
                         generation->skip_special_tokens, generation->continues_text);
    stop_scanner_init(&generation->stops, stops);
}

static void free_text(struct generation *generation)
{
    detokenizer_free(&generation->detokenizer);
    stop_scanner_free(&generation->stops);
}

struct generation *generation_create(struct generation_shared *shared,
                                     const struct generation_request *request, generation_callback callback,
                                     void *context)
{
    struct generation *generation = memory_new(1, sizeof *generation);
    *generation = (struct generation){
        .prompt = hold_prompt(request),
        .placement = {.request_id = request->request_id, .is_trial = request->is_trial},
        .shared = shared,
        .adapter = adapter_keep(request->adapter),
        .min_tokens = request->min_tokens,
        .only_reads = request->max_tokens == 0,
        .keep_stop_token = request->keep_stop_token,
        .skip_special_tokens = request->skip_special_tokens,
        .continues_text = request->continues_text || request->grammar,
        .callback = callback,
        .prefetch = request->prefetch,
        .context = context,
    };
    set_sequence(generation, request);
    set_end_tokens(generation, request);
    shared->prepare(generation, request);
    generation->scores_wanted = generation->sequence.progress.scores_left;
    start_text(generation, request->stops);
    return generation;
}

void generation_destroy(struct generation *generation)
{
    generation_leave(generation);
    free_text(generation);
    beam_search_destroy(generation->beams);
    constraint_destroy(generation->constraint);
    guesser_destroy(generation->guesser);
    adapter_release(generation->adapter);
    free(generation->end_tokens.items);
    free(generation->sequence.progress.output.items);
    release_prompt(generation->prompt);
    free((void *)generation->sequence.request.biases);
    free(generation->sequence.request.prompt_samples);
    sequence_pooling_destroy(generation->sequence.request.pooling);
    free(generation);
}

void generation_enter(struct generation *generation, struct scheduler *scheduler)
{
    generation->scheduler = scheduler;
    if (generation->beams)
        beam_search_enter(generation->beams);
    else
        scheduler_add(scheduler, &generation->sequence);
}

void generation_leave(struct generation *generation)
{
    if (generation->scheduler && generation->beams)
        beam_search_leave(generation->beams);
    else if (generation->scheduler)
        scheduler_remove(generation->scheduler, &generation->sequence);
    generation->scheduler = NULL;
}

bool generation_has_started(const struct generation *generation)
{
    return generation->beams ? beam_search_has_started(generation->beams)
                             : generation->sequence.progress.was_admitted;
}

bool generation_is_in_flight(const struct generation *generation)
{
    return generation->scheduler &&
           (generation->beams ? beam_search_is_in_flight(generation->beams)
                              : scheduler_is_in_flight(generation->scheduler, &generation->sequence));
}

/* What the event points to must outlive the generation. */
static void announce(struct generation *generation, struct generation_event *event)
{
    generation_callback callback = generation->callback;
    void *context = generation->context;
    struct sample *prompt_samples = generation->sequence.request.prompt_samples;
    generation->sequence.request.prompt_samples = NULL;
    int32_t virtual_tokens = adapter_virtual_tokens(generation->adapter);
    event->prompt_samples = event->failure || event->finish == FINISH_ABORTED || !prompt_samples
                                ? NULL
                                : prompt_samples + virtual_tokens;
    event->admitted_at = generation->sequence.progress.admitted_at;
    event->cached_tokens = MAX(generation->sequence.progress.cached_tokens - virtual_tokens, 0);
    if (event->finish != FINISH_NONE && !event->more_beams)
        generation->shared->release(generation);
    callback(context, event);
    free(prompt_samples);
}

void generation_fail(struct generation *generation, enum finish_reason finish, const char *reason)
{
    announce(generation, &(struct generation_event){.finish = finish, .failure = reason});
}

/* The event of the output's token number `count`, counting from 1. Its text lies in the shared buffers. */
static struct generation_event spell(struct generation *generation, const struct sample *sample,
                                     int32_t count, bool completes)
{
    struct generation_shared *shared = generation->shared;
    const struct tokenizer *tokenizer = shared->tokenizer;
    int32_t token = sample->chosen.token;
    bool ends = token_list_has(&generation->end_tokens, token);
    bool is_last =
        generation->sequence.request.prompt_length + count == generation->sequence.request.max_length;
    bool dropped =
        ends && (!generation->keep_stop_token || generation_config_is_end_token(shared->config, token));
    struct generation_event event = {
        .finish = ends || completes ? FINISH_STOP
                  : is_last         ? FINISH_LENGTH
                                    : FINISH_NONE,
        .sample = sample,
        .weight_version = shared->weight_version,
        .hidden = dropped ||
                  (tokenizer && generation->skip_special_tokens && tokenizer_is_special(tokenizer, token)),
    };
    buffer_truncate(&shared->decoded, 0);
    buffer_truncate(&shared->released, 0);
    if (tokenizer && !dropped)
        detokenizer_push(&generation->detokenizer, token, &shared->decoded);
    if (tokenizer && event.finish != FINISH_NONE)
        detokenizer_finish(&generation->detokenizer, &shared->decoded);
    if (count <= generation->min_tokens)
        stop_scanner_pass(&generation->stops, shared->decoded.data, shared->decoded.length,
                          &shared->released);
    else if (stop_scanner_feed(&generation->stops, shared->decoded.data, shared->decoded.length,
                               &shared->released) ||
             (event.finish != FINISH_NONE && stop_scanner_flush(&generation->stops, &shared->released)))
        event.finish = FINISH_STOP;
    event.stop_string = generation->stops.found;
    event.text = buffer_text(&shared->released);
    event.text_length = shared->released.length;
    return event;
}

static void announce_abort(struct generation *generation, int32_t beam, bool more_beams)
{
    struct generation_shared *shared = generation->shared;
    buffer_truncate(&shared->decoded, 0);
    buffer_truncate(&shared->released, 0);
    if (shared->tokenizer)
        detokenizer_finish(&generation->detokenizer, &shared->decoded);
    if (!stop_scanner_feed(&generation->stops, shared->decoded.data, shared->decoded.length,
                           &shared->released))
        stop_scanner_flush(&generation->stops, &shared->released);
    announce(generation, &(struct generation_event){.finish = FINISH_ABORTED,
                                                    .text = buffer_text(&shared->released),
                                                    .text_length = shared->released.length,
                                                    .beam = beam,
                                                    .more_beams = more_beams});
}

/* A beam that has not come to an end was cut short. */
static void announce_beam(struct generation *generation, int32_t beam, bool more_beams)
{
    const struct stop_set *stops = generation->stops.set;
    free_text(generation);
    start_text(generation, stops);
    int32_t count;
    struct sample *samples = beam_search_result(generation->beams, beam, &count);
    struct generation_event event = {.finish = FINISH_NONE};
    for (int32_t i = 0; i < count && event.finish == FINISH_NONE; i++) {
        event = spell(generation, &samples[i], i + 1, false);
        event.beam = beam;
        event.more_beams = more_beams;
        announce(generation, &event);
    }
    free(samples);
    if (event.finish == FINISH_NONE)
        announce_abort(generation, beam, more_beams);
}

void generation_abort(struct generation *generation)
{
    if (generation->sequence.request.pooling) {
        generation_fail(generation, FINISH_UNAVAILABLE, "the request has been aborted by the operator");
        return;
    }
    if (!generation->beams) {
        announce_abort(generation, 0, false);
        return;
    }
    beam_search_cut_short(generation->beams);
    int32_t count = beam_search_result_count(generation->beams);
    for (int32_t beam = 0; beam < count; beam++)
        announce_beam(generation, beam, beam + 1 < count);
}

void generation_drop_unreported(struct generation *generation)
{
    if (generation->beams)
        beam_search_start_over(generation->beams);
    else if (generation->token_count == 0)
        generation->sequence.progress.scores_left = generation->scores_wanted;
}

static void take_beam_sample(struct generation *generation, struct sequence *sequence,
                             const struct sample *sample)
{
    if (generation->sequence.progress.admitted_at == 0)
        generation->sequence.progress.admitted_at = sequence->progress.admitted_at;
    int32_t before = beam_search_length(generation->beams);
    if (!beam_search_take(generation->beams, sequence, sample)) {
        int32_t length = beam_search_length(generation->beams);
        if (length > before && length % STEPS_PER_NEWS == 0)
            generation->callback(generation->context, &(struct generation_event){.searched = STEPS_PER_NEWS});
        return;
    }
    int32_t count = beam_search_result_count(generation->beams);
    if (count == 0)
        generation_fail(generation, FINISH_FAILED,
                        "the vocabulary has too few likely tokens for so many beams");
    for (int32_t beam = 0; beam < count; beam++)
        announce_beam(generation, beam, beam + 1 < count);
}

static bool is_finite(const struct sequence *sequence, const struct sample *sample)
{
    for (int32_t i = 0; sequence->request.prompt_samples && i < sequence->request.prompt_length - 1; i++)
        if (sequence->request.prompt_samples[i].chosen.token == SAMPLE_NOT_A_NUMBER)
            return false;
    return sample->chosen.token != SAMPLE_NOT_A_NUMBER;
}

static void on_token(struct sequence *sequence, const struct sample *sample)
{
    struct generation *generation = sequence->owner;
    struct error error;
    enum constraint_state state = CONSTRAINT_OPEN;
    if (generation->constraint)
        state = constraint_advance(generation->constraint, sample->chosen.token, &error);
    if (state == CONSTRAINT_FAILED || !is_finite(sequence, sample)) {
        generation_fail(generation, FINISH_FAILED, state == CONSTRAINT_FAILED ? error.message : NOT_FINITE);
        return;
    }

    generation->token_count++;
    if (generation->beams) {
        take_beam_sample(generation, sequence, sample);
        return;
    }
    bool goes_on = state == CONSTRAINT_OPEN && sequence_token_count(sequence) < sequence->request.max_length;
    if (generation->guesser && goes_on)
        guesser_advance(generation->guesser, sample->chosen.token);
    struct generation_event event = {.finish = FINISH_LENGTH, .text = ""};
    if (!generation->only_reads)
        event = spell(generation, sample, (int32_t)generation->token_count, state == CONSTRAINT_COMPLETE);
    announce(generation, &event);
}

static void prefetch_generation(const struct sequence *sequence, const struct sample *sample)
{
    const struct generation *generation = sequence->owner;
    PREFETCH(generation);
    if (generation->shared->tokenizer)
        tokenizer_prefetch_token(generation->shared->tokenizer, sample->chosen.token);
}

static void prefetch_output(const struct sequence *sequence, const struct sample *sample)
{
    (void)sample;
    const struct generation *generation = sequence->owner;
    PREFETCH_ARRAY_END(&sequence->progress.output);
    PREFETCH_ARRAY_END(&generation->end_tokens);
    if (generation->shared->tokenizer)
        detokenizer_prefetch(&generation->detokenizer);
    if (generation->guesser)
        guesser_prefetch(generation->guesser);
    if (generation->prefetch)
        generation->prefetch(generation->context);
}

/* A token's way to its socket passes some twenty small allocations, which have left the CPU's caches since
 * the last step. Fetched one after the other, they would take most of the event loop's time, so two short
 * passes first fetch many at once. */
void generation_complete_step(struct scheduler *scheduler, const struct sample *samples)
{
    scheduler_preview(scheduler, samples, prefetch_generation);
    scheduler_preview(scheduler, samples, prefetch_output);
    scheduler_complete(scheduler, samples, on_token);
}

static void on_vectors(struct sequence *sequence)
{
    struct sequence_pooling *pooling = sequence->request.pooling;
    for (size_t i = 0; i < (size_t)pooling->count * (size_t)pooling->width; i++) {
        if (!isfinite(pooling->vectors[i])) {
            generation_fail(sequence->owner, FINISH_FAILED, NOT_FINITE);
            return;
        }
    }
    float *vectors = pooling->vectors;
    pooling->vectors = NULL;
    announce(sequence->owner,
             &(struct generation_event){
                 .finish = FINISH_STOP, .text = "", .vectors = vectors, .vector_count = pooling->count});
    free(vectors);
}

void generation_complete_vectors(struct scheduler *scheduler, const float *vectors, int32_t width)
{
    scheduler_complete_vectors(scheduler, vectors, width, on_vectors);
}
