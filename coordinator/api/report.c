#include "coordinator/api/report.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/utf8.h"
#include "coordinator/api/prompt.h"

#define MOST_TOKENS_PER_CHARACTER 4

/* The totals of a call's inferences, for its log line. */
struct account {
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t generated_tokens;
    double first_result_at;
    bool outcomes[OUTCOME_COUNT];
};

void report_start(struct http_exchange *exchange, const struct inference_list *inferences)
{
    http_record_of(exchange)->subject = inferences;
    for (size_t i = 0; i < inferences->count; i++)
        inferences->items[i]->queued_at = clock_seconds();
}

static enum outcome outcome_of(const struct choice *choice)
{
    if (choice->finish == FINISH_NONE)
        return choice->inference->failure.status ? OUTCOME_ERROR : OUTCOME_ABORT;
    return choice->finish == FINISH_STOP ? OUTCOME_STOP : OUTCOME_LENGTH;
}

void report_progress(struct api *api, struct http_exchange *exchange, struct choice *choice)
{
    struct statistics *statistics = &api->telemetry->statistics;
    struct course *course = &choice->course;
    if (course->first_result_at == 0) {
        struct generation_request asked = request_generation(&choice->inference->request, choice->prompt, 0);
        course->arrived_at = http_record_of(exchange)->arrived_at;
        course->queued_at = choice->inference->queued_at;
        course->prompt_tokens = (int32_t)choice->prompt->tokens.count;
        course->max_tokens = asked.max_tokens;
        course->comes_at_once = asked.beams.width > 1;
    }
    statistics_add_result(statistics, course, (int32_t)choice->tokens.count - course->generated_tokens);
    if (choice->finish != FINISH_NONE)
        statistics_end_sequence(statistics, course, outcome_of(choice));
}

static void write_text(struct buffer *out, const char *name, const char *text)
{
    buffer_printf(out, " %s=", name);
    json_write_string(out, text);
}

void report_error(struct http_exchange *exchange, const char *message)
{
    write_text(&http_record_of(exchange)->note, "error", message);
}

/* Counts the choices that did not finish; the others have been counted. */
static void close_prompt(struct statistics *statistics, const struct inference *inference, size_t prompt,
                         struct account *account)
{
    bool whole = !inference->failure.status && inference->running == 0;
    int32_t longest = 0;
    for (int32_t i = 0; i < inference->request.candidates; i++) {
        const struct choice *choice = inference_choice(inference, prompt, i);
        if (choice->finish == FINISH_NONE && whole)
            continue; /* a search may find fewer beams than it was asked for */
        if (choice->finish == FINISH_NONE)
            statistics_end_sequence(statistics, &choice->course, outcome_of(choice));
        account->outcomes[outcome_of(choice)] = true;
        double first = choice->course.first_result_at;
        if (first > 0 && (account->first_result_at == 0 || first < account->first_result_at))
            account->first_result_at = first;
        longest = MAX(longest, choice->course.generated_tokens);
    }
    if (whole)
        statistics_end_prompt(statistics, inference->request.candidates, longest);
}

static struct account close_inferences(struct statistics *statistics, const struct inference_list *inferences)
{
    struct account account = {0};
    for (size_t i = 0; i < inferences->count; i++) {
        const struct inference *inference = inferences->items[i];
        for (size_t prompt = 0; inference->choices && prompt < inference->request.prompts.count; prompt++)
            close_prompt(statistics, inference, prompt, &account);
        account.prompt_tokens += inference->prompt_tokens;
        account.cached_tokens += inference->cached_tokens;
        account.generated_tokens += inference->completion_tokens;
    }
    return account;
}

static void write_account(struct buffer *out, const struct account *account, double arrived_at)
{
    buffer_printf(out, " prompt_tokens=%" PRId64 " cached_tokens=%" PRId64 " generated_tokens=%" PRId64,
                  account->prompt_tokens, account->cached_tokens, account->generated_tokens);
    if (account->first_result_at > 0)
        buffer_printf(out, " first_token=%.3f", account->first_result_at - arrived_at);
    const char *before = " finish=";
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
        if (account->outcomes[outcome]) {
            buffer_printf(out, "%s%s", before, outcome_names[outcome]);
            before = ",";
        }
    }
}

/* Writes the prompt as the model saw it, up to `room` characters. Returns the room that is left. */
static int64_t write_prompt(struct buffer *out, const struct served_model *model, struct token_list tokens,
                            int64_t room)
{
    struct buffer text = {0};
    size_t all_tokens = tokens.count;
    tokens.count = MIN(tokens.count, (size_t)room * MOST_TOKENS_PER_CHARACTER);
    if (model->tokenizer)
        prompt_to_text(model, &tokens, &text);
    else
        api_write_token_ids(&text, &tokens);
    size_t length = 0;
    for (int32_t code; length < text.length && room > 0; room--)
        length += utf8_next(text.data + length, text.length - length, &code);
    buffer_append_string(out, " prompt=");
    json_write_bytes(out, buffer_text(&text), length);
    buffer_append_string(out, length < text.length || tokens.count < all_tokens ? "..." : "");
    buffer_free(&text);
    return room;
}

static void write_prompts(struct buffer *out, const struct inference_list *inferences, int64_t room)
{
    for (size_t i = 0; i < inferences->count; i++) {
        const struct request *request = &inferences->items[i]->request;
        for (size_t prompt = 0; prompt < request->prompts.count && room > 0; prompt++)
            room = write_prompt(out, request->model, request->prompts.items[prompt].tokens, room);
    }
}

/* Logs a failure inside a stream or a list, which the HTTP status does not show. */
static void write_first_failure(struct buffer *out, const struct inference_list *inferences)
{
    for (size_t i = 0; i < inferences->count; i++) {
        if (inferences->items[i]->failure.status) {
            write_text(out, "error", inferences->items[i]->failure.error.message);
            return;
        }
    }
}

void report_end(void *api, const struct http_record *record)
{
    struct telemetry *telemetry = ((struct api *)api)->telemetry;
    const struct inference_list *inferences = record->subject;
    struct buffer details = {0};
    if (inferences && inferences->count > 0) {
        struct account account = close_inferences(&telemetry->statistics, inferences);
        if (record->status == HTTP_OK)
            write_first_failure(&details, inferences);
        if (inferences->items[0]->body_id)
            write_text(&details, "body_id", inferences->items[0]->body_id);
        write_text(&details, "model", inferences->items[0]->request.chosen.name);
        write_account(&details, &account, record->arrived_at);
        write_prompts(&details, inferences, telemetry_prompt_characters(telemetry));
    }
    telemetry_end_exchange(telemetry, record, buffer_text(&details));
    buffer_free(&details);
}
