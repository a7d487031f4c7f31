#include <inttypes.h>
#include <math.h>

#include "base/hash.h"
#include "coordinator/api/anthropic.h"

static bool has_only_finite_numbers(const cJSON *value)
{
    for (const cJSON *child = value->child; child; child = child->next)
        if (!has_only_finite_numbers(child))
            return false;
    return !cJSON_IsNumber(value) || isfinite(value->valuedouble);
}

/* A call's input must be an object, and clients raise an error on anything else. Damaged arguments therefore
 * become a member of one, so that the tool refuses them and the model can try again. */
static void write_input(const struct reply_item *call, struct buffer *out)
{
    struct error ignored;
    cJSON *parsed = json_parse(buffer_text(&call->text), call->text.length, &ignored);
    if (parsed && cJSON_IsObject(parsed) && has_only_finite_numbers(parsed)) {
        json_write_value(out, parsed);
    } else {
        buffer_append_string(out, "{\"INVALID_JSON\":");
        json_write_bytes(out, buffer_text(&call->text), call->text.length);
        buffer_append_byte(out, '}');
    }
    cJSON_Delete(parsed);
}

/* Clients send a signature back, and want one. Nothing checks it. */
static void write_signature(const struct reply_item *item, struct buffer *out)
{
    buffer_printf(out, "\"signature\":\"%016" PRIx64 "\"", hash_bytes(0, item->text.data, item->text.length));
}

/* In a stream a block starts empty. */
static void write_block(const struct anthropic_inference *self, const struct reply_item *item, bool is_whole,
                        struct buffer *out)
{
    if (item->kind == ITEM_CALL) {
        buffer_printf(out,
                      "{\"type\":\"tool_use\",\"id\":\"toolu_%016" PRIx64 "%02zx\",\"name\":", self->id_bits,
                      (size_t)(item - self->stream.items.items));
        json_write_string(out, item->name);
        buffer_append_string(out, is_whole ? ",\"input\":" : ",\"input\":{}");
        if (is_whole)
            write_input(item, out);
    } else {
        const char *type = item->kind == ITEM_TEXT ? "text" : "thinking";
        buffer_printf(out, "{\"type\":\"%s\",\"%s\":", type, type);
        json_write_bytes(out, buffer_text(&item->text), is_whole ? item->text.length : 0);
    }
    if (item->kind == ITEM_REASONING) {
        buffer_append_string(out, is_whole ? "," : ",\"signature\":\"\"");
        if (is_whole)
            write_signature(item, out);
    }
    buffer_append_byte(out, '}');
}

static void begin_block_event(const struct anthropic_inference *self, const char *step, struct buffer *out)
{
    buffer_printf(out, "{\"type\":\"content_block_%s\",\"index\":%zu", step, self->stream.index);
}

static void begin_block(void *dialect, const struct reply_item *item, struct buffer *out)
{
    begin_block_event(dialect, "start", out);
    buffer_append_string(out, ",\"content_block\":");
    write_block(dialect, item, false, out);
    buffer_append_string(out, "}\n");
}

static void write_delta(const struct anthropic_inference *self, enum item_kind kind, const char *text,
                        size_t length, struct buffer *out)
{
    static const char *const starts[] = {[ITEM_REASONING] = "\"thinking_delta\",\"thinking\"",
                                         [ITEM_TEXT] = "\"text_delta\",\"text\"",
                                         [ITEM_CALL] = "\"input_json_delta\",\"partial_json\""};
    begin_block_event(self, "delta", out);
    buffer_printf(out, ",\"delta\":{\"type\":%s:", starts[kind]);
    json_write_bytes(out, text, length);
    buffer_append_string(out, "}}\n");
}

/* A call's arguments wait for their end, since only then is it known whether they are an object. */
static void grow_block(void *dialect, const struct reply_item *item, const char *text, size_t length,
                       struct buffer *out)
{
    if (item->kind != ITEM_CALL)
        write_delta(dialect, item->kind, text, length, out);
}

static void end_block(void *dialect, const struct reply_item *item, bool is_cut, struct buffer *out)
{
    (void)is_cut;
    if (item->kind == ITEM_CALL) {
        struct buffer input = {0};
        write_input(item, &input);
        write_delta(dialect, ITEM_CALL, input.data, input.length, out);
        buffer_free(&input);
    } else if (item->kind == ITEM_REASONING) {
        begin_block_event(dialect, "delta", out);
        buffer_append_string(out, ",\"delta\":{\"type\":\"signature_delta\",");
        write_signature(item, out);
        buffer_append_string(out, "}}\n");
    }
    begin_block_event(dialect, "stop", out);
    buffer_append_string(out, "}\n");
}

/* The three counts of input add up to the prompt. */
static void write_usage(const struct inference *inference, struct buffer *out)
{
    buffer_printf(out,
                  "\"usage\":{\"input_tokens\":%" PRId64 ",\"cache_creation_input_tokens\":0,"
                  "\"cache_read_input_tokens\":%" PRId64 ",\"output_tokens\":%" PRId64 "}",
                  inference->prompt_tokens - inference->cached_tokens, inference->cached_tokens,
                  inference->completion_tokens);
}

static void write_stop(const struct anthropic_inference *self, struct buffer *out)
{
    const struct choice *choice = self->inference.choices;
    const char *reason = choice->stop_string                 ? "stop_sequence"
                         : self->stream.items.call_count > 0 ? "tool_use"
                                                             : "end_turn";
    if (choice->finish == FINISH_ABORTED) /* which tells a client that it may ask to go on */
        reason = "pause_turn";
    else if (choice->finish != FINISH_STOP)
        reason = choice->tokens.count < (size_t)self->inference.request.max_tokens
                     ? "model_context_window_exceeded"
                     : "max_tokens";
    buffer_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":%s", reason,
                  choice->stop_string ? "" : "null");
    if (choice->stop_string)
        json_write_bytes(out, choice->stop_string->text, choice->stop_string->length);
}

/* Leaves the list of blocks open. */
static void open_message(const struct inference *inference, struct buffer *out)
{
    buffer_printf(out,
                  "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", inference->id);
    json_write_string(out, request_model_name(&inference->request));
    buffer_append_byte(out, ',');
    write_usage(inference, out);
    buffer_append_string(out, ",\"content\":[");
}

static void open_stream(struct anthropic_inference *self, struct buffer *out)
{
    if (self->has_started)
        return;
    self->has_started = true;
    buffer_append_string(out, "{\"type\":\"message_start\",\"message\":");
    open_message(&self->inference, out);
    buffer_append_string(out, "],\"stop_reason\":null,\"stop_sequence\":null}}\n");
}

void anthropic_write_keep_alive(struct inference *inference, struct buffer *out)
{
    open_stream((struct anthropic_inference *)inference, out);
    buffer_append_string(out, "{\"type\":\"ping\"}\n");
}

void anthropic_write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    static const struct item_writer writer = {begin_block, grow_block, end_block};
    struct anthropic_inference *self = (struct anthropic_inference *)inference;
    open_stream(self, out);
    item_stream_read(&self->stream, choice);
    item_stream_tell(&self->stream, choice, &writer, self, out);
}

void anthropic_write(struct inference *inference, struct buffer *out)
{
    struct anthropic_inference *self = (struct anthropic_inference *)inference;
    if (inference->request.stream) {
        buffer_append_string(out, "{\"type\":\"message_delta\",\"delta\":{");
        write_stop(self, out);
        buffer_append_string(out, "},");
        write_usage(inference, out);
        buffer_append_string(out, "}\n{\"type\":\"message_stop\"}\n");
        return;
    }
    item_stream_read(&self->stream, inference->choices);
    open_message(inference, out);
    for (size_t i = 0; i < self->stream.items.count; i++)
        write_block(self, &self->stream.items.items[i], true, api_next_item(out));
    buffer_append_string(out, "],");
    write_stop(self, out);
    buffer_append_byte(out, '}');
}
