#include "coordinator/api/report.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log_format.h"
#include "base/utf8.h"
#include "coordinator/api/prompt.h"
#include "coordinator/telemetry/traces/tracer.h"

#define MOST_TOKENS_PER_CHARACTER 4

/* The totals of a call's inferences, for its log line and its span. */
struct account {
    int64_t prompt_tokens;
    int64_t cached_tokens;
    int64_t generated_tokens;
    int32_t max_tokens;
    double admitted_at;
    double first_result_at;
    double last_result_at;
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
    return choice->finish == FINISH_ABORTED ? OUTCOME_ABORT
           : choice->finish == FINISH_STOP  ? OUTCOME_STOP
                                            : OUTCOME_LENGTH;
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
    if (choice->finish != FINISH_ABORTED)
        statistics_add_result(statistics, course, (int32_t)choice->tokens.count - course->generated_tokens);
    if (choice->finish != FINISH_NONE)
        statistics_end_sequence(statistics, course, outcome_of(choice));
}

void report_error(struct http_exchange *exchange, const char *message)
{
    log_field_text(&http_record_of(exchange)->note, "error", message);
}

/* A time of 0 is that of an event that has not happened. */
static double earlier(double first, double second)
{
    return first > 0 && second > 0 ? MIN(first, second) : MAX(first, second);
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
        account->max_tokens = MAX(account->max_tokens, choice->course.max_tokens);
        account->admitted_at = earlier(account->admitted_at, choice->course.admitted_at);
        account->first_result_at = earlier(account->first_result_at, choice->course.first_result_at);
        account->last_result_at = MAX(account->last_result_at, choice->course.last_result_at);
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

/* With commas between. */
static void list_outcomes(struct buffer *out, const struct account *account)
{
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        if (account->outcomes[outcome])
            buffer_printf(out, "%s%s", out->length ? "," : "", outcome_names[outcome]);
}

static void write_account(struct buffer *out, const struct account *account, double arrived_at)
{
    log_field_integer(out, "prompt_tokens", account->prompt_tokens);
    log_field_integer(out, "cached_tokens", account->cached_tokens);
    log_field_integer(out, "generated_tokens", account->generated_tokens);
    if (account->first_result_at > 0)
        log_field_seconds(out, "first_token", account->first_result_at - arrived_at);
    struct buffer finish = {0};
    list_outcomes(&finish, account);
    if (finish.length > 0)
        log_field_word(out, "finish", finish.data);
    buffer_free(&finish);
}

/* Writes the prompt as the model saw it, as a JSON string of up to `*room` characters, and takes those from
 * `*room`. Returns whether the prompt was shortened. */
static bool write_prompt(struct buffer *out, const struct served_model *model, struct token_list tokens,
                         int64_t *room)
{
    struct buffer text = {0};
    size_t all_tokens = tokens.count;
    tokens.count = MIN(tokens.count, (size_t)*room * MOST_TOKENS_PER_CHARACTER);
    if (model->tokenizer)
        prompt_to_text(model, &tokens, &text);
    else
        api_write_token_ids(&text, &tokens);
    size_t length = 0;
    for (int32_t code; length<text.length && * room> 0; --*room)
        length += utf8_next(text.data + length, text.length - length, &code);
    json_write_bytes(out, buffer_text(&text), length);
    bool is_shortened = length < text.length || tokens.count < all_tokens;
    buffer_free(&text);
    return is_shortened;
}

/* Text has a field for each prompt. A JSON object cannot repeat a name, so it has a list. */
static void write_prompts(struct buffer *out, const struct inference_list *inferences, int64_t room)
{
    bool as_list = log_format_is_json() && room > 0;
    bool is_shortened = false;
    if (as_list)
        buffer_append_byte(log_field(out, "prompts"), '[');
    for (size_t i = 0; i < inferences->count; i++) {
        const struct request *request = &inferences->items[i]->request;
        for (size_t prompt = 0; prompt < request->prompts.count && room > 0; prompt++) {
            bool is_cut = write_prompt(as_list ? api_next_item(out) : log_field(out, "prompt"),
                                       request->model, request->prompts.items[prompt].tokens, &room);
            buffer_append_string(out, is_cut && !as_list ? "..." : "");
            is_shortened |= is_cut;
        }
    }
    buffer_append_string(out, as_list ? "]" : "");
    if (as_list && is_shortened)
        log_field_true(out, "prompt_shortened");
}

/* A failure inside a stream or a list does not show in the HTTP status. NULL if there is none. */
static const struct api_error *first_failure(const struct inference_list *inferences)
{
    for (size_t i = 0; i < inferences->count; i++)
        if (inferences->items[i]->failure.status)
            return &inferences->items[i]->failure;
    return NULL;
}

/* Queues the call's span, and names its trace in the log line. */
static void trace(struct tracer *tracer, const struct http_record *record, const struct account *account,
                  struct buffer *details)
{
    const struct inference_list *inferences = record->subject;
    const struct request *request = &inferences->items[0]->request;
    const struct api_error *failure = first_failure(inferences);
    struct buffer finish = {0};
    list_outcomes(&finish, account);
    struct traced_request traced = {
        .model = request->chosen.name,
        .finish = buffer_text(&finish),
        .failure_status = failure ? failure->status : 0,
        .generates = account->generated_tokens > 0,
        .temperature = request->generation.sampling.temperature,
        .top_p = request->generation.sampling.top_p,
        .choices = request->choices,
        .max_tokens = account->max_tokens,
        .prompt_tokens = account->prompt_tokens,
        .cached_tokens = account->cached_tokens,
        .generated_tokens = account->generated_tokens,
        .queued_at = inferences->items[0]->queued_at,
        .admitted_at = account->admitted_at,
        .first_result_at = account->first_result_at,
        .last_result_at = account->last_result_at,
    };
    struct trace_id_text id = tracer_add(tracer, record, &traced);
    if (id.text[0])
        log_field_word(details, "trace_id", id.text);
    buffer_free(&finish);
}

void report_end(void *api, const struct http_record *record)
{
    struct telemetry *telemetry = ((struct api *)api)->telemetry;
    const struct inference_list *inferences = record->subject;
    struct buffer details = {0};
    if (inferences && inferences->count > 0) {
        struct account account = close_inferences(&telemetry->statistics, inferences);
        const struct api_error *failure = first_failure(inferences);
        if (record->status == HTTP_OK && failure)
            log_field_text(&details, "error", failure->error.message);
        if (inferences->items[0]->body_id)
            log_field_text(&details, "body_id", inferences->items[0]->body_id);
        log_field_text(&details, "model", inferences->items[0]->request.chosen.name);
        write_account(&details, &account, record->arrived_at);
        if (telemetry->config.tracer)
            trace(telemetry->config.tracer, record, &account, &details);
        write_prompts(&details, inferences, telemetry_prompt_characters(telemetry));
    }
    telemetry_end_exchange(telemetry, record, buffer_text(&details));
    buffer_free(&details);
}
