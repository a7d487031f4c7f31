#include "coordinator/api/inference.h"

#include <stdlib.h>

#include "base/prefetch.h"
#include "coordinator/engine/beams.h"
#include "coordinator/engine/constraint.h"

/* The sizes of a reply's parts as JSON, in the wordiest dialect. Once a reply is written, its exact size is
 * counted. */
enum {
    CHOICE_BYTES = 256, /* without its text and its lists */
    LOGPROB_BYTES = 80,
    TOKEN_ID_BYTES = 7,
    NUMBER_BYTES = 13,
    ESCAPED_BYTE = 6,
    USUAL_TOKEN_TEXT = 4,
};

struct choice *inference_choice(const struct inference *inference, size_t prompt, int32_t ordinal)
{
    return &inference->choices[prompt * inference->request.candidates + ordinal];
}

/* The memory of one output token: in its choice, in the engine, and in a reply that is written at the end. */
static size_t token_bytes(const struct request *request, size_t text_length)
{
    size_t kept = sizeof(struct output_token) + sizeof(int32_t) + text_length +
                  MAX(request->logprobs, 0) * sizeof(struct token_logprob);
    size_t written = text_length * ESCAPED_BYTE + (size_t)(request->logprobs + 1) * LOGPROB_BYTES;
    return kept + (request->stream ? 0 : written + TOKEN_ID_BYTES);
}

/* The memory that one step adds for all the generations of one prompt. */
static size_t step_bytes(const struct request *request)
{
    return (size_t)request->candidates * token_bytes(request, USUAL_TOKEN_TEXT) +
           (size_t)request->generation.beams.width * beam_token_bytes(request->logprobs);
}

/* The size of what a reply repeats of the prompt, in each choice. */
static size_t repeated_bytes(const struct request *request, const struct prompt *prompt, bool lists_ids)
{
    struct buffer escaped = {0};
    json_write_bytes(&escaped, buffer_text(&prompt->text), prompt->text.length);
    size_t bytes = escaped.length + prompt->history.length;
    buffer_free(&escaped);
    return bytes + prompt->tokens.count * ((size_t)(request->prompt_logprobs + 1) * LOGPROB_BYTES +
                                           (lists_ids ? TOKEN_ID_BYTES : 0));
}

static size_t prompt_bytes(const struct request *request, const struct prompt *prompt, bool lists_ids)
{
    const struct served_model *model = request->model;
    struct generation_request first = request_generation(request, prompt, 0);
    struct generation_request other = request_generation(request, prompt, 1);
    size_t candidates = (size_t)MAX(request->candidates, 1);
    size_t own = prompt->text.length + prompt->history.length +
                 prompt->tokens.count *
                     (2 * sizeof(int32_t) + (first.scores_prompt ? samples_bytes(first.prompt_logprobs) : 0));
    size_t generations = generation_request_bytes(&first, model->vocabulary_size) +
                         (candidates - 1) * generation_request_bytes(&other, model->vocabulary_size) +
                         candidates * (sizeof(struct choice) + CHOICE_BYTES);
    generations +=
        candidates * constraint_bytes_for_rules(&first, &model->generation->rules, model->vocabulary_size);
    size_t vector_values = (size_t)MAX(prompt->pooling.position_count, 1) * (size_t)model->task.outputs;
    /* A stream writes one choice at a time. */
    return own + generations + vector_values * (sizeof(float) + NUMBER_BYTES) +
           repeated_bytes(request, prompt, lists_ids) * (request->stream ? 1 : candidates);
}

/* The tokens that a choice is sure to generate. Further output is counted as it comes, since most replies end
 * long before their limit. */
static size_t certain_tokens(const struct request *request, const struct prompt *prompt)
{
    if (request->stream)
        return 0;
    struct generation_request asked = request_generation(request, prompt, 0);
    bool may_end = !asked.ignore_end_tokens || asked.grammar || asked.stop_token_count > 0 ||
                   request->stops.strings.count > 0;
    return (size_t)(may_end ? asked.min_tokens : asked.max_tokens);
}

size_t inference_foresee_bytes(struct inference *inference, bool lists_prompt_ids)
{
    const struct request *request = &inference->request;
    size_t bytes = inference->dialect_bytes;
    for (size_t i = 0; i < request->prompts.count; i++) {
        bytes += prompt_bytes(request, &request->prompts.items[i], lists_prompt_ids);
        inference->prepaid_bytes += certain_tokens(request, &request->prompts.items[i]) * step_bytes(request);
    }
    return bytes + inference->prepaid_bytes;
}

static void count_output(struct inference *inference, size_t bytes)
{
    size_t prepaid = MIN(bytes, inference->prepaid_bytes);
    inference->prepaid_bytes -= prepaid;
    if (inference->exchange && bytes > prepaid)
        http_hold_more(inference->exchange, bytes - prepaid);
}

static void cancel_generations(struct inference *inference)
{
    for (size_t i = 0; i < inference->choice_count; i++) {
        if (inference->choices[i].generation)
            engine_cancel(inference->choices[i].generation);
        inference->choices[i].generation = NULL;
    }
}

static int by_mean_logprob(const void *left, const void *right)
{
    const struct choice *first = left;
    const struct choice *second = right;
    double lead =
        first->logprob_sum * (double)second->tokens.count - second->logprob_sum * (double)first->tokens.count;
    return lead > 0 ? -1 : lead < 0 ? 1 : first->index - second->index;
}

static void rank_candidates(struct inference *inference)
{
    const struct request *request = &inference->request;
    for (size_t prompt = 0; prompt < request->prompts.count; prompt++) {
        struct choice *first = inference_choice(inference, prompt, 0);
        int32_t index = first->index;
        qsort(first, (size_t)request->candidates, sizeof *first, by_mean_logprob);
        for (int32_t i = 0; i < request->candidates; i++)
            first[i].index = index + i;
    }
}

/* Call after the event's token has been added. An opener of several tokens counts once it is whole. */
static void count_reasoning(struct choice *choice, const struct generation_event *event)
{
    bool inside = reasoning_is_inside(choice->reasoning);
    for (size_t i = 0; i < event->text_length && choice->reasoning.state != REASONING_NONE; i++) {
        reasoning_advance(&choice->reasoning, event->text[i]);
        inside |= reasoning_is_inside(choice->reasoning);
    }
    if (!inside)
        return;
    choice->inference->reasoning_tokens += (int64_t)(choice->tokens.count - choice->reasoning_tokens);
    choice->reasoning_tokens = choice->tokens.count;
}

static void keep_scores(struct prompt *prompt, const struct sample *samples, int32_t longest_list)
{
    prompt->scores = samples_create(prompt->tokens.count - 1, longest_list);
    for (size_t i = 0; i + 1 < prompt->tokens.count; i++)
        sample_copy(&prompt->scores[i], &samples[i]);
}

/* Call it before the token is added. */
static void note_version(struct choice *choice, const char *version)
{
    size_t count = choice->versions.count;
    if (count == 0 || strcmp(choice->versions.items[count - 1].version, version) != 0)
        ARRAY_PUSH(&choice->versions,
                   (struct version_span){memory_duplicate_string(version), choice->tokens.count});
}

static void gather(struct choice *choice, const struct generation_event *event)
{
    choice->finish = event->finish;
    choice->stop_string = event->stop_string;
    choice->course.admitted_at = event->admitted_at;
    choice->course.cached_tokens = event->cached_tokens;
    if (event->prompt_samples && !choice->prompt->scores)
        keep_scores(choice->prompt, event->prompt_samples, choice->inference->request.prompt_logprobs);
    if (event->vectors) {
        size_t values = (size_t)event->vector_count * (size_t)choice->inference->request.model->task.outputs;
        choice->prompt->vectors = memory_duplicate(event->vectors, values, sizeof(float));
        choice->prompt->vector_count = event->vector_count;
        choice->inference->pooled_values += (int64_t)values;
    }
    choice->newest_text = choice->text.length;
    buffer_append(&choice->text, event->text, event->text_length);
    const struct sample *sample = event->sample;
    if (!sample)
        return;
    if (choice->inference->request.lists_versions)
        note_version(choice, event->weight_version);
    struct output_token token = {.chosen = sample->chosen,
                                 .hidden = event->hidden,
                                 .top.first = (int32_t)choice->top.count,
                                 .text_start = choice->newest_text,
                                 .text_end = choice->text.length};
    token.top.count = MAX(MIN(sample->top_count, choice->inference->request.logprobs), 0);
    for (int32_t i = 0; i < token.top.count; i++)
        ARRAY_PUSH(&choice->top, sample->top[i]);
    ARRAY_PUSH(&choice->tokens, token);
    choice->logprob_sum += sample->chosen.logprob;
    choice->inference->completion_tokens++;
    count_reasoning(choice, event);
    if (!choice->inference->request.generation.beams.width) /* beams were counted during their search */
        count_output(choice->inference, token_bytes(&choice->inference->request, event->text_length));
}

static void on_event(void *context, const struct generation_event *event)
{
    struct choice *owner = context;
    struct inference *inference = owner->inference;
    if (event->searched > 0) {
        count_output(inference, (size_t)event->searched * step_bytes(&inference->request));
        return;
    }
    bool gone = event->finish != FINISH_NONE && !event->more_beams;
    if (gone)
        owner->generation = NULL;
    if (event->failure) {
        inference->failure.status = event->finish == FINISH_FAILED    ? HTTP_INTERNAL
                                    : event->finish == FINISH_REFUSED ? HTTP_BADREQUEST
                                                                      : HTTP_SERVUNAVAIL;
        error_format(&inference->failure.error, "%s", event->failure);
        cancel_generations(inference);
        inference->listener.on_end(inference->listener.context, inference);
        return;
    }

    struct choice *choice = owner + event->beam;
    if (choice->tokens.count == 0 && (choice - inference->choices) % inference->request.candidates == 0)
        inference->cached_tokens += event->cached_tokens;
    gather(choice, event);
    inference->listener.on_progress(inference->listener.context, choice);
    if (!gone || --inference->running > 0)
        return;
    if (inference->request.candidates > inference->request.choices)
        rank_candidates(inference);
    inference->listener.on_end(inference->listener.context, inference);
}

static void prefetch_choice(const void *context)
{
    const struct choice *choice = context;
    const struct inference *inference = choice->inference;
    PREFETCH(choice);
    PREFETCH_ARRAY_END(&choice->tokens);
    prefetch_buffer_end(&choice->text);
    PREFETCH(&inference->request.generation.beams);
    PREFETCH(&inference->request.logprobs);
    PREFETCH(&inference->completion_tokens);
    PREFETCH(&inference->listener);
    if (inference->listener.prefetch)
        inference->listener.prefetch(inference->listener.context, choice);
}

static void start_prompt(struct inference *inference, struct engine *engine, size_t index)
{
    struct request *request = &inference->request;
    struct prompt *prompt = &request->prompts.items[index];
    struct choice *choices = inference_choice(inference, index, 0);
    for (int32_t i = 0; i < request->candidates; i++)
        choices[i] = (struct choice){.inference = inference,
                                     .prompt = prompt,
                                     .index = (int32_t)index * request->choices + i,
                                     .reasoning = request->format.syntax.reasoning};

    int32_t count = request->generation.beams.width ? 1 : request->candidates;
    uint64_t fork_group = count > 1 ? api_random() | 1 : 0;
    for (int32_t i = 0; i < count; i++) {
        struct generation_request generation = request_generation(request, prompt, i);
        generation.fork_group = fork_group;
        generation.request_id = inference->id;
        generation.prefetch = prefetch_choice;
        generation.sibling = (i > 0 ? choices : inference->choices)->generation;
        choices[i].generation = engine_generate(engine, &generation, on_event, &choices[i]);
    }
    inference->running += (size_t)count;
    inference->prompt_tokens += (int64_t)prompt->tokens.count;
}

void inference_start(struct inference *inference, struct engine *engine, struct inference_listener listener)
{
    inference->listener = listener;
    inference->choice_count = inference->request.prompts.count * inference->request.candidates;
    inference->choices = memory_new(inference->choice_count, sizeof *inference->choices);
    for (size_t i = 0; i < inference->request.prompts.count; i++)
        start_prompt(inference, engine, i);
}

void inference_free(struct inference *inference)
{
    cancel_generations(inference);
    for (size_t i = 0; i < inference->choice_count; i++) {
        buffer_free(&inference->choices[i].text);
        free(inference->choices[i].tokens.items);
        free(inference->choices[i].top.items);
        for (size_t span = 0; span < inference->choices[i].versions.count; span++)
            free(inference->choices[i].versions.items[span].version);
        free(inference->choices[i].versions.items);
    }
    free(inference->choices);
    free(inference->body_id);
    request_free(&inference->request);
}

void choice_write_text(const struct choice *choice, struct buffer *out)
{
    struct buffer whole = {0};
    buffer_append(&whole, choice->prompt->text.data, choice->prompt->text.length);
    buffer_append(&whole, choice->text.data, choice->text.length);
    json_write_bytes(out, whole.data, whole.length);
    buffer_free(&whole);
}

const char *choice_finish_json(const struct choice *choice)
{
    static const char *const reasons[] = {[FINISH_NONE] = "null",
                                          [FINISH_STOP] = "\"stop\"",
                                          [FINISH_LENGTH] = "\"length\"",
                                          [FINISH_ABORTED] = "\"abort\""};
    return reasons[choice->finish];
}

void choice_write_versions(const struct choice *choice, struct buffer *out)
{
    if (!choice->inference->request.lists_versions || choice->finish == FINISH_NONE)
        return;
    buffer_append_string(out, ",\"weight_versions\":[");
    for (size_t i = 0; i < choice->versions.count; i++) {
        const struct version_span *span = &choice->versions.items[i];
        buffer_append_string(api_next_item(out), "{\"version\":");
        json_write_string(out, span->version);
        buffer_printf(out, ",\"start\":%zu,\"end\":%zu}", span->first,
                      i + 1 < choice->versions.count ? span[1].first : choice->tokens.count);
    }
    buffer_append_byte(out, ']');
}
