#include "coordinator/api/task.h"

#include <stdlib.h>

struct choice *task_choice(const struct task *task, size_t prompt, int32_t ordinal)
{
    return &task->choices[prompt * task->request.candidates + ordinal];
}

static void cancel_generations(struct task *task)
{
    for (size_t i = 0; i < task->choice_count; i++) {
        if (task->choices[i].generation)
            engine_cancel(task->choices[i].generation);
        task->choices[i].generation = NULL;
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

static void rank_candidates(struct task *task)
{
    const struct request *request = &task->request;
    for (size_t prompt = 0; prompt < request->prompts.count; prompt++) {
        struct choice *first = task_choice(task, prompt, 0);
        int32_t index = first->index;
        qsort(first, (size_t)request->candidates, sizeof *first, by_mean_logprob);
        for (int32_t i = 0; i < request->candidates; i++)
            first[i].index = index + i;
    }
}

static void gather(struct choice *choice, const struct generation_event *event)
{
    choice->finish = event->finish;
    choice->stop_string = event->stop_string;
    choice->course.admitted_at = event->admitted_at;
    choice->course.cached_tokens = event->cached_tokens;
    if (event->prompt_samples && !choice->prompt->scores)
        choice->prompt->scores =
            memory_duplicate(event->prompt_samples, choice->prompt->tokens.count - 1, sizeof(struct sample));
    if (event->vectors) {
        size_t values = (size_t)event->vector_count * (size_t)choice->task->request.model->task.outputs;
        choice->prompt->vectors = memory_duplicate(event->vectors, values, sizeof(float));
        choice->prompt->vector_count = event->vector_count;
        choice->task->pooled_values += (int64_t)values;
    }
    const struct sample *sample = event->sample;
    if (!sample)
        return;
    struct output_token token = {.chosen = sample->chosen,
                                 .hidden = event->hidden,
                                 .top.first = (int32_t)choice->top.count,
                                 .text_start = choice->text.length,
                                 .text_end = choice->text.length + event->text_length};
    token.top.count = MAX(MIN(sample->top_count, choice->task->request.logprobs), 0);
    for (int32_t i = 0; i < token.top.count; i++)
        ARRAY_PUSH(&choice->top, sample->top[i]);
    ARRAY_PUSH(&choice->tokens, token);
    buffer_append(&choice->text, event->text, event->text_length);
    choice->logprob_sum += sample->chosen.logprob;
    choice->task->completion_tokens++;
}

static void on_event(void *context, const struct generation_event *event)
{
    struct choice *owner = context;
    struct task *task = owner->task;
    bool gone = event->finish != FINISH_NONE && !event->more_beams;
    if (gone)
        owner->generation = NULL;
    if (event->failure) {
        task->failure.status = event->finish == FINISH_FAILED    ? HTTP_INTERNAL
                               : event->finish == FINISH_REFUSED ? HTTP_BADREQUEST
                                                                 : HTTP_SERVUNAVAIL;
        error_format(&task->failure.error, "%s", event->failure);
        cancel_generations(task);
        task->listener.on_end(task->listener.context, task);
        return;
    }

    struct choice *choice = owner + event->beam;
    if (choice->tokens.count == 0 && (choice - task->choices) % task->request.candidates == 0)
        task->cached_tokens += event->cached_tokens;
    gather(choice, event);
    task->listener.on_progress(task->listener.context, choice);
    if (!gone || --task->running > 0)
        return;
    if (task->request.candidates > task->request.choices)
        rank_candidates(task);
    task->listener.on_end(task->listener.context, task);
}

static void start_prompt(struct task *task, struct engine *engine, size_t index)
{
    struct request *request = &task->request;
    struct prompt *prompt = &request->prompts.items[index];
    struct choice *choices = task_choice(task, index, 0);
    for (int32_t i = 0; i < request->candidates; i++)
        choices[i] =
            (struct choice){.task = task, .prompt = prompt, .index = (int32_t)index * request->choices + i};

    int32_t count = request->generation.beams.width ? 1 : request->candidates;
    uint64_t family = count > 1 ? api_random() | 1 : 0;
    for (int32_t i = 0; i < count; i++) {
        struct generation_request generation = request_generation(request, prompt, i);
        generation.family = family;
        choices[i].generation = engine_generate(engine, &generation, on_event, &choices[i]);
    }
    task->running += (size_t)count;
    task->prompt_tokens += (int64_t)prompt->tokens.count;
}

void task_start(struct task *task, struct engine *engine, struct task_listener listener)
{
    task->listener = listener;
    task->choice_count = task->request.prompts.count * task->request.candidates;
    task->choices = memory_new(task->choice_count, sizeof *task->choices);
    for (size_t i = 0; i < task->request.prompts.count; i++)
        start_prompt(task, engine, i);
}

void task_free(struct task *task)
{
    cancel_generations(task);
    for (size_t i = 0; i < task->choice_count; i++) {
        buffer_free(&task->choices[i].text);
        free(task->choices[i].tokens.items);
        free(task->choices[i].top.items);
    }
    free(task->choices);
    free(task->body_id);
    request_free(&task->request);
}

void choice_write_text(const struct choice *choice, struct buffer *out)
{
    struct buffer whole = {0};
    buffer_append(&whole, choice->prompt->text.data, choice->prompt->text.length);
    buffer_append(&whole, choice->text.data, choice->text.length);
    json_write_bytes(out, whole.data, whole.length);
    buffer_free(&whole);
}
