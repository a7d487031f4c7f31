#include "benchmarks/load/stream.h"

#include <string.h>

#include "benchmarks/load/target.h"

/* Only a request's first failure is recorded. */
static void fail(struct request *request, const char *reason)
{
    if (!request->failure)
        request->failure = memory_duplicate_string(reason);
}

static bool has_text(const char *text)
{
    return text && *text;
}

static void read_choice(struct stream *stream, const cJSON *choice, double now)
{
    struct request *request = stream->request;
    const cJSON *delta = json_get(choice, "delta");
    const char *text = delta ? json_get_string(delta, "content") : json_get_string(choice, "text");
    bool has_output = has_text(text) || has_text(json_get_string(delta, "reasoning_content")) ||
                      has_text(json_get_string(delta, "reasoning")) || json_get(delta, "tool_calls");
    bool finishes = has_text(json_get_string(choice, "finish_reason"));

    /* A token may have no text. But a chunk that only names the role can come before the prompt is read, and
     * one that only gives the finish reason follows the last token. */
    if (has_output || (finishes ? request->token_times.count == 0 : !json_get(delta, "role")))
        ARRAY_PUSH(&request->token_times, now);
    request->answered_at = now;
    stream->finished |= finishes;
    if (text && stream->keep_text)
        json_unpack_text(&request->text, text);
}

static void read_usage(struct request *request, const cJSON *usage)
{
    request->has_usage |= json_to_integer(json_get(usage, "completion_tokens"), &request->output_tokens);
    json_to_integer(json_get(usage, "prompt_tokens"), &request->input_tokens);
    json_to_integer(json_get(json_get(usage, "prompt_tokens_details"), "cached_tokens"),
                    &request->cached_tokens);
}

static void read_event(struct stream *stream, double now)
{
    if (strcmp(stream->data.data, "[DONE]") == 0) {
        stream->finished = true;
        return;
    }
    struct error error;
    cJSON *event = json_parse(stream->data.data, stream->data.length, &error);
    const cJSON *choices = json_get(event, "choices");
    if (!event) {
        fail(stream->request, "an event of the stream is not JSON");
    } else if (json_get(event, "error") || (!choices && target_error_message(event))) {
        const char *message = target_error_message(event);
        error_format(&error, "error in the stream: %s", message ? message : stream->data.data);
        fail(stream->request, error.message);
    } else {
        if (choices && cJSON_IsArray(choices) && choices->child)
            read_choice(stream, choices->child, now);
        if (json_get(event, "usage"))
            read_usage(stream->request, json_get(event, "usage"));
    }
    cJSON_Delete(event);
}

static void read_line(struct stream *stream, const char *line, size_t length, double now)
{
    length -= length > 0 && line[length - 1] == '\r';
    size_t name = strlen("data:");
    if (length == 0 && stream->data.length > 0) {
        read_event(stream, now);
        buffer_truncate(&stream->data, 0);
    } else if (length > name && memcmp(line, "data:", name) == 0) {
        name += line[name] == ' ';
        if (stream->data.length > 0)
            buffer_append_byte(&stream->data, '\n');
        buffer_append(&stream->data, line + name, length - name);
    }
}

void stream_feed(struct stream *stream, const char *bytes, size_t length, double now)
{
    struct buffer *unread = &stream->unread;
    buffer_append(unread, bytes, length);
    size_t taken = 0;
    for (const char *end; (end = memchr(unread->data + taken, '\n', unread->length - taken));) {
        size_t line_length = (size_t)(end - unread->data) - taken;
        read_line(stream, unread->data + taken, line_length, now);
        taken += line_length + 1;
    }
    buffer_consume(unread, taken);
}

void stream_end(struct stream *stream, const char *failure, double now)
{
    struct request *request = stream->request;
    if (failure)
        fail(request, failure);
    else
        stream_feed(stream, "\n\n", 2, now);
    if (request->token_times.count == 0)
        fail(request, "the reply is not a stream of tokens");
    if (!stream->finished)
        fail(request, "the stream ended with no finish reason");
    if (!request->has_usage)
        request->output_tokens = (int64_t)request->token_times.count;
    buffer_free(&stream->unread);
    buffer_free(&stream->data);
}
