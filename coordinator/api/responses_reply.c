/* A plain response is written by the same steps as a stream, without their events. */
#include <inttypes.h>
#include <time.h>

#include "coordinator/api/prompt.h"
#include "coordinator/api/response_store.h"
#include "coordinator/api/responses.h"

/* How each kind of output item is written. */
struct item_form {
    const char *type;
    const char *id_prefix;
    const char *events; /* the middle of the names of its delta and done events */
    const char *key;    /* of its text */
    const char *lists;  /* members that its part must have */
};

static const struct item_form reasoning_form = {"reasoning", "rs", "reasoning_text", "text", ""};
static const struct item_form message_form = {"message", "msg", "output_text", "text",
                                              ",\"annotations\":[],\"logprobs\":[]"};
static const struct item_form function_form = {"function_call", "fc", "function_call_arguments", "arguments",
                                               ""};
static const struct item_form custom_form = {"custom_tool_call", "ctc", "custom_tool_call_input", "input",
                                             ""};

/* NULL for an item that is left out. */
static const struct item_form *form_of(const struct responses_inference *self, const struct reply_item *item)
{
    if (item->kind == ITEM_REASONING)
        return self->inference.request.shows_reasoning ? &reasoning_form : NULL;
    if (item->kind == ITEM_TEXT)
        return &message_form;
    return cJSON_IsTrue(json_get(json_get(self->renamed, item->name), "is_custom")) ? &custom_form
                                                                                    : &function_form;
}

/* Starts an event's object. The caller adds members, and `end_event`. */
static void begin_event(struct responses_inference *self, const char *subject, const char *step,
                        struct buffer *out)
{
    buffer_printf(out, "{\"type\":\"response.%s%s\",\"sequence_number\":%zu", subject, step,
                  self->sequence_number++);
}

static void end_event(struct buffer *out)
{
    buffer_append_string(out, "}\n");
}

static void write_item_id(const struct responses_inference *self, const char *key, const char *prefix,
                          struct buffer *out)
{
    buffer_printf(out, ",\"%s\":\"%s_%s%zu\"", key, prefix, self->digits, self->output_count);
}

static void begin_item_event(struct responses_inference *self, const struct reply_item *item,
                             const char *subject, const char *step, struct buffer *out)
{
    begin_event(self, subject, step, out);
    write_item_id(self, "item_id", form_of(self, item)->id_prefix, out);
    buffer_printf(out, ",\"output_index\":%zu%s", self->output_count,
                  item->kind == ITEM_CALL ? "" : ",\"content_index\":0");
}

static void write_name(const struct responses_inference *self, const struct reply_item *call,
                       struct buffer *out)
{
    const cJSON *renamed = json_get(self->renamed, call->name);
    buffer_append_string(out, ",\"name\":");
    json_write_string(out, renamed ? json_get_string(renamed, "name") : call->name);
    if (json_get(renamed, "namespace")) {
        buffer_append_string(out, ",\"namespace\":");
        json_write_value(out, json_get(renamed, "namespace"));
    }
}

/* A custom tool's text is its one argument. If the model has written something else, the tool gets that, and
 * can say what is wrong with it. */
static void write_text(const struct responses_inference *self, const struct reply_item *item,
                       struct buffer *out)
{
    struct error ignored;
    cJSON *arguments = form_of(self, item) == &custom_form
                           ? json_parse(buffer_text(&item->text), item->text.length, &ignored)
                           : NULL;
    if (json_get_string(arguments, "input"))
        json_write_value(out, json_get(arguments, "input"));
    else
        json_write_bytes(out, buffer_text(&item->text), item->text.length);
    cJSON_Delete(arguments);
}

/* Appends the item's text under its key; an empty one unless `is_whole`. */
static void write_text_member(const struct responses_inference *self, const struct reply_item *item,
                              bool is_whole, struct buffer *out)
{
    buffer_printf(out, ",\"%s\":%s", form_of(self, item)->key, is_whole ? "" : "\"\"");
    if (is_whole)
        write_text(self, item, out);
}

static void write_part(const struct responses_inference *self, const struct reply_item *item, bool is_whole,
                       struct buffer *out)
{
    buffer_printf(out, "{\"type\":\"%s\"", form_of(self, item)->events);
    write_text_member(self, item, is_whole, out);
    buffer_printf(out, "%s}", form_of(self, item)->lists);
}

static void write_item(const struct responses_inference *self, const struct reply_item *item,
                       const char *status, struct buffer *out)
{
    const struct item_form *form = form_of(self, item);
    bool is_whole = strcmp(status, "in_progress") != 0;
    buffer_printf(out, "{\"type\":\"%s\"", form->type);
    write_item_id(self, "id", form->id_prefix, out);
    buffer_printf(out, ",\"status\":\"%s\"", status);
    if (item->kind == ITEM_CALL) {
        write_item_id(self, "call_id", "call", out);
        write_name(self, item, out);
        write_text_member(self, item, is_whole, out);
    } else {
        buffer_printf(out, ",%s,\"content\":[",
                      item->kind == ITEM_TEXT ? "\"role\":\"assistant\"" : "\"summary\":[]");
        if (is_whole)
            write_part(self, item, true, out);
        buffer_append_byte(out, ']');
    }
    buffer_append_byte(out, '}');
}

static void write_part_event(struct responses_inference *self, const struct reply_item *item, bool is_whole,
                             struct buffer *out)
{
    if (item->kind == ITEM_CALL)
        return;
    begin_item_event(self, item, "content_part", is_whole ? ".done" : ".added", out);
    buffer_append_string(out, ",\"part\":");
    write_part(self, item, is_whole, out);
    end_event(out);
}

static bool has_events(const struct responses_inference *self, const struct reply_item *item)
{
    return self->inference.request.stream && form_of(self, item);
}

static void begin_item(void *dialect, const struct reply_item *item, struct buffer *out)
{
    struct responses_inference *self = dialect;
    if (!has_events(self, item))
        return;
    begin_event(self, "output_item", ".added", out);
    buffer_printf(out, ",\"output_index\":%zu,\"item\":", self->output_count);
    write_item(self, item, "in_progress", out);
    end_event(out);
    write_part_event(self, item, false, out);
}

static void begin_delta(struct responses_inference *self, const struct reply_item *item, struct buffer *out)
{
    begin_item_event(self, item, form_of(self, item)->events, ".delta", out);
    buffer_append_string(out, item->kind == ITEM_TEXT ? ",\"logprobs\":[],\"delta\":" : ",\"delta\":");
}

/* A custom tool's text is known only once its arguments have ended. */
static void grow_item(void *dialect, const struct reply_item *item, const char *text, size_t length,
                      struct buffer *out)
{
    struct responses_inference *self = dialect;
    if (!has_events(self, item) || form_of(self, item) == &custom_form)
        return;
    begin_delta(self, item, out);
    json_write_bytes(out, text, length);
    end_event(out);
}

static void write_end_of_text(struct responses_inference *self, const struct reply_item *item,
                              struct buffer *out)
{
    const struct item_form *form = form_of(self, item);
    if (form == &custom_form) {
        begin_delta(self, item, out);
        write_text(self, item, out);
        end_event(out);
    }
    begin_item_event(self, item, form->events, ".done", out);
    if (form == &function_form)
        write_name(self, item, out);
    buffer_append_string(out, item->kind == ITEM_TEXT ? ",\"logprobs\":[]" : "");
    write_text_member(self, item, true, out);
    end_event(out);
    write_part_event(self, item, true, out);
}

static void end_item(void *dialect, const struct reply_item *item, bool is_cut, struct buffer *out)
{
    struct responses_inference *self = dialect;
    if (!form_of(self, item))
        return;
    buffer_append_string(&self->output, self->output_count > 0 ? "," : "");
    size_t start = self->output.length;
    write_item(self, item, is_cut ? "incomplete" : "completed", &self->output);
    if (has_events(self, item)) {
        write_end_of_text(self, item, out);
        begin_event(self, "output_item", ".done", out);
        buffer_printf(out, ",\"output_index\":%zu,\"item\":%s", self->output_count,
                      self->output.data + start);
        end_event(out);
    }
    self->output_count++;
}

static void read_choice(struct responses_inference *self, const struct choice *choice, struct buffer *out)
{
    static const struct item_writer writer = {begin_item, grow_item, end_item};
    item_stream_read(&self->stream, choice);
    item_stream_tell(&self->stream, choice, &writer, self, out);
}

/* Leaves the object open for `error`, `incomplete_details` and `usage`. */
static void open_response(const struct responses_inference *self, const char *status, struct buffer *out)
{
    buffer_printf(out,
                  "{\"id\":\"" RESPONSE_ID_PREFIX "%s\",\"object\":\"response\",\"created_at\":%" PRId64
                  ",\"status\":\"%s\",%s,\"output\":[%s]",
                  self->digits, self->created_at, status, buffer_text(&self->settings),
                  buffer_text(&self->output));
}

static void write_progress(struct responses_inference *self, const char *event, struct buffer *out)
{
    begin_event(self, event, "", out);
    buffer_append_string(out, ",\"response\":");
    open_response(self, "in_progress", out);
    buffer_append_string(out, ",\"error\":null,\"incomplete_details\":null}");
    end_event(out);
}

static void open_stream(struct responses_inference *self, struct buffer *out)
{
    if (self->sequence_number > 0)
        return;
    write_progress(self, "created", out);
    write_progress(self, "in_progress", out);
}

/* Codex counts only events, not comments. */
void responses_write_keep_alive(struct inference *inference, struct buffer *out)
{
    struct responses_inference *self = (struct responses_inference *)inference;
    if (self->sequence_number > 0)
        write_progress(self, "in_progress", out);
    open_stream(self, out);
}

void responses_write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    open_stream((struct responses_inference *)inference, out);
    read_choice((struct responses_inference *)inference, choice, out);
}

static void write_ended(const struct responses_inference *self, bool is_complete, struct buffer *out)
{
    const struct inference *inference = &self->inference;
    open_response(self, is_complete ? "completed" : "incomplete", out);
    if (is_complete)
        buffer_printf(out, ",\"completed_at\":%lld", (long long)time(NULL));
    buffer_printf(out,
                  ",\"error\":null,\"incomplete_details\":%s,\"usage\":{\"input_tokens\":%" PRId64
                  ",\"input_tokens_details\":{\"cached_tokens\":%" PRId64 ",\"cache_write_tokens\":0},"
                  "\"output_tokens\":%" PRId64 ",\"output_tokens_details\":{\"reasoning_tokens\":%" PRId64
                  "},\"total_tokens\":%" PRId64 "}}",
                  is_complete || inference->choices->finish == FINISH_ABORTED
                      ? "null"
                      : "{\"reason\":\"max_output_tokens\"}",
                  inference->prompt_tokens, inference->cached_tokens, inference->completion_tokens,
                  inference->reasoning_tokens, inference->prompt_tokens + inference->completion_tokens);
}

static void store(struct responses_inference *self, const struct buffer *response)
{
    struct buffer id = {0};
    buffer_printf(&id, RESPONSE_ID_PREFIX "%s", self->digits);
    if (self->output.length > 0)
        buffer_append(api_next_item(&self->history), self->output.data, self->output.length);
    buffer_append_byte(&self->history, ']');
    response_store_add(
        self->inference.request.model->responses, (struct response_name){id.data, self->owner},
        (const struct buffer *[]){[STORED_RESPONSE] = response, [STORED_HISTORY] = &self->history});
    buffer_free(&id);
}

void responses_write(struct inference *inference, struct buffer *out)
{
    struct responses_inference *self = (struct responses_inference *)inference;
    bool is_stream = inference->request.stream;
    bool is_complete = inference->choices->finish == FINISH_STOP;
    if (!is_stream)
        read_choice(self, inference->choices, out);
    struct buffer response = {0};
    write_ended(self, is_complete, &response);
    if (self->stores)
        store(self, &response);
    if (is_stream) {
        begin_event(self, is_complete ? "completed" : "incomplete", "", out);
        buffer_append_string(out, ",\"response\":");
    }
    buffer_append(out, response.data, response.length);
    if (is_stream)
        end_event(out);
    buffer_free(&response);
}

void responses_write_failure(struct inference *inference, const struct api_error *failure, struct buffer *out)
{
    struct responses_inference *self = (struct responses_inference *)inference;
    const char *code = strstr(failure->error.message, PROMPT_CONTEXT_IS) ? "context_length_exceeded"
                       : failure->status == HTTP_TOO_MANY_REQUESTS       ? "rate_limit_exceeded"
                       : failure->status == HTTP_BADREQUEST              ? "invalid_prompt"
                                                                         : "server_error";
    open_stream(self, out);
    begin_event(self, "failed", "", out);
    buffer_append_string(out, ",\"response\":");
    open_response(self, "failed", out);
    buffer_printf(out, ",\"incomplete_details\":null,\"error\":{\"code\":\"%s\",\"message\":", code);
    json_write_string(out, failure->error.message);
    buffer_append_string(out, "}}");
    end_event(out);
}
