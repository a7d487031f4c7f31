#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "base/prefetch.h"
#include "coordinator/api/chat_message.h"
#include "coordinator/api/openai_logprobs.h"
#include "coordinator/text/tokenizer/characters.h"

/* How much of a choice has been written. */
struct sent {
    bool any;
    size_t tokens;
    size_t bytes;
    size_t characters;
    struct chat_message *message;
};

static void open_reply(struct openai_inference *self, struct buffer *out)
{
    if (!self->sent) {
        self->sent = memory_new(self->inference.choice_count, sizeof *self->sent);
        const char *object = !self->chat                      ? "text_completion"
                             : self->inference.request.stream ? "chat.completion.chunk"
                                                              : "chat.completion";
        buffer_printf(&self->opening, "{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                      self->chat ? "chatcmpl" : "cmpl", self->inference.id, object, (long long)time(NULL));
        const struct request *request = &self->inference.request;
        json_write_string(&self->opening, request_model_name(request));
    }
    buffer_append(out, self->opening.data, self->opening.length);
}

void openai_release(struct inference *inference)
{
    struct openai_inference *self = (struct openai_inference *)inference;
    for (size_t i = 0; self->sent && i < inference->choice_count; i++)
        chat_message_free(self->sent[i].message);
    free(self->sent);
    free(self->role);
    buffer_free(&self->opening);
    buffer_free(&self->scratch);
    buffer_free(&self->prompt_text);
}

/* Chats have these at the top level, and completions in each choice. */
static void write_prompt_details(struct openai_inference *self, const struct prompt *prompt,
                                 struct buffer *out)
{
    if (self->return_token_ids) {
        buffer_append_string(out, ",\"prompt_token_ids\":");
        api_write_token_ids(out, &prompt->tokens);
    }
    if (self->prompt_text.data) {
        buffer_append_string(out, ",\"prompt_text\":");
        json_write_bytes(out, self->prompt_text.data, self->prompt_text.length);
        buffer_free(&self->prompt_text); /* only a stream's first chunk has it */
    }
    if (self->return_details && prompt->images.list.count > 0) {
        buffer_append_string(out, ",\"images_size\":");
        prompt_images_write_sizes(&prompt->images, out);
    }
    if (self->prompt_logprobs != SAMPLING_NO_LOGPROBS) {
        buffer_append_string(out, ",\"prompt_logprobs\":");
        openai_write_prompt_logprobs(self, prompt, out);
    }
}

/* The role is sent with the first token, since benchmarks would take an earlier chunk for the first token. */
static void write_message(struct openai_inference *self, const struct choice *choice, struct sent *sent,
                          struct slice text, struct buffer *out)
{
    bool stream = self->inference.request.stream;
    buffer_append_string(out, stream ? "\"delta\":{" : "\"message\":{\"refusal\":null,");
    if (!sent->any) {
        buffer_append_string(out, "\"role\":");
        json_write_string(out, self->role);
        buffer_append_byte(out, ',');
        sent->message = chat_message_create(&self->inference.request, &choice->prompt->text);
    }
    chat_message_add(sent->message, text.data, text.length, choice->finish);
    chat_message_write(sent->message, stream, out);
    buffer_append_byte(out, '}');
}

static void write_new_text(struct openai_inference *self, const struct choice *choice, struct sent *sent,
                           struct buffer *out)
{
    struct slice text = slice_part(slice_of(&choice->text), sent->bytes, choice->text.length);
    if (self->chat) {
        write_message(self, choice, sent, text, out);
        return;
    }
    buffer_append_string(out, "\"text\":");
    if (sent->any)
        json_write_bytes(out, text.data, text.length);
    else
        choice_write_text(choice, out);
}

/* vLLM's member: which of the request's own stop strings or tokens ended the choice. */
void openai_write_stop_reason(const struct choice *choice, struct buffer *out)
{
    const struct request *request = &choice->inference->request;
    buffer_append_string(out, ",\"stop_reason\":");
    if (choice->stop_string) {
        json_write_bytes(out, choice->stop_string->text, choice->stop_string->length);
        return;
    }
    for (size_t i = 0; choice->finish == FINISH_STOP && i < request->stop_tokens.count; i++) {
        if (request->stop_tokens.items[i] == choice->tokens.items[choice->tokens.count - 1].chosen.token) {
            buffer_printf(out, "%d", request->stop_tokens.items[i]);
            return;
        }
    }
    buffer_append_string(out, "null");
}

static const char *finish_reason(const struct choice *choice, const struct sent *sent)
{
    bool has_calls = choice->finish == FINISH_STOP && sent->message && chat_message_has_calls(sent->message);
    return has_calls ? "\"tool_calls\"" : choice_finish_json(choice);
}

static void write_choice(struct openai_inference *self, const struct choice *choice, struct buffer *out)
{
    const struct request *request = &self->inference.request;
    struct sent *sent = &self->sent[choice->index];
    buffer_append_string(api_next_item(out), "{\"index\":");
    buffer_append_number(out, (size_t)choice->index, 10);
    buffer_append_byte(out, ',');
    write_new_text(self, choice, sent, out);
    buffer_append_string(out, ",\"logprobs\":");
    if (request->logprobs == SAMPLING_NO_LOGPROBS)
        buffer_append_string(out, "null");
    else if (self->chat)
        openai_write_chat_logprobs(self, choice, sent->tokens, out);
    else
        openai_write_completion_logprobs(self, choice, sent->tokens, &sent->characters, out);
    if (self->return_token_ids) {
        buffer_append_string(out, ",\"token_ids\":[");
        for (size_t i = sent->tokens; i < choice->tokens.count; i++)
            buffer_printf(api_next_item(out), "%d", choice->tokens.items[i].chosen.token);
        buffer_append_byte(out, ']');
    }
    if (!self->chat && !sent->any)
        write_prompt_details(self, choice->prompt, out);
    choice_write_versions(choice, out);
    openai_write_stop_reason(choice, out);
    buffer_append_string(out, ",\"finish_reason\":");
    buffer_append_string(out, finish_reason(choice, sent));
    buffer_append_byte(out, '}');
    sent->any = true;
    sent->tokens = choice->tokens.count;
    sent->bytes = choice->text.length;
}

void openai_close_with_usage(const struct inference *inference, struct buffer *out)
{
    buffer_printf(out,
                  "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                  ",\"total_tokens\":%" PRId64 ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}",
                  inference->prompt_tokens, inference->completion_tokens,
                  inference->prompt_tokens + inference->completion_tokens, inference->cached_tokens);
    if (((const struct openai_inference *)inference)->chat &&
        reply_format_reasons(&inference->request.model->format))
        buffer_printf(out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%" PRId64 "}",
                      inference->reasoning_tokens);
    buffer_append_string(out, "}}");
}

void openai_write_event(struct inference *inference, struct choice *choice, struct buffer *out)
{
    struct openai_inference *self = (struct openai_inference *)inference;
    open_reply(self, out);
    if (self->chat && !self->sent[choice->index].any)
        write_prompt_details(self, choice->prompt, out);
    buffer_append_string(out, ",\"choices\":[");
    write_choice(self, choice, out);
    if (self->continuous_usage)
        openai_close_with_usage(inference, out);
    else
        buffer_append_string(out, self->include_usage ? "],\"usage\":null}" : "]}");
}

void openai_prefetch_event(const struct inference *inference, const struct choice *choice)
{
    const struct openai_inference *self = (const struct openai_inference *)inference;
    if (!self->sent)
        return;
    PREFETCH(&self->chat);
    prefetch_bytes(self->opening.data, self->opening.length);
    if (self->sent[choice->index].message)
        chat_message_prefetch(self->sent[choice->index].message);
}

void openai_write(struct inference *inference, struct buffer *out)
{
    struct openai_inference *self = (struct openai_inference *)inference;
    const struct request *request = &inference->request;
    if (request->stream && !self->include_usage)
        return;
    open_reply(self, out);
    if (self->chat && !request->stream)
        write_prompt_details(self, request->prompts.items, out);
    buffer_append_string(out, ",\"choices\":[");
    for (size_t prompt = 0; !request->stream && prompt < request->prompts.count; prompt++)
        for (int32_t i = 0; i < request->choices; i++)
            write_choice(self, inference_choice(inference, prompt, i), out);
    openai_close_with_usage(inference, out);
}
