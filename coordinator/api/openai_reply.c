#include "coordinator/api/openai_reply.h"

#include <inttypes.h>
#include <math.h>
#include <time.h>

#include "common/utf8.h"

/* What OpenAI sends for a token that cannot occur. */
#define LOWEST_LOGPROB (-9999.0F)

void openai_reply_init(struct openai_reply *reply, const struct served_model *model,
                       const struct openai_request *request)
{
    *reply = (struct openai_reply){.model = model, .request = request};
    const char *object = !request->chat    ? "text_completion"
                         : request->stream ? "chat.completion.chunk"
                                           : "chat.completion";
    buffer_printf(&reply->opening,
                  "{\"id\":\"%s-%016" PRIx64 "%016" PRIx64 "\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                  request->chat ? "chatcmpl" : "cmpl", api_random(), api_random(), object,
                  (long long)time(NULL));
    json_write_string(&reply->opening, model->names[0]);
}

void openai_reply_free(struct openai_reply *reply)
{
    buffer_free(&reply->opening);
    buffer_free(&reply->scratch);
}

static struct buffer *next_item(struct buffer *list)
{
    if (list->length > 0)
        buffer_append_byte(list, ',');
    return list;
}

/* Writes the token as a JSON string, and leaves its bytes in `scratch`. */
static void write_token(struct openai_reply *reply, int32_t token, struct buffer *out)
{
    struct buffer *bytes = &reply->scratch;
    buffer_truncate(bytes, 0);
    if (reply->model->tokenizer)
        tokenizer_token_bytes(reply->model->tokenizer, token, bytes);

    if (reply->request->tokens_as_ids || bytes->length == 0) {
        buffer_printf(out, "\"token_id:%d\"", token);
    } else if (reply->request->chat || utf8_valid_prefix(bytes->data, bytes->length) == bytes->length) {
        json_write_bytes(out, bytes->data, bytes->length);
    } else {
        /* Completions use tokens as keys, so parts of characters must stay distinct. This is OpenAI's
         * spelling. */
        buffer_append_string(out, "\"bytes:");
        for (size_t i = 0; i < bytes->length; i++)
            buffer_printf(out, "\\\\x%02x", (unsigned char)bytes->data[i]);
        buffer_append_byte(out, '"');
    }
}

static void write_logprob(float logprob, struct buffer *out)
{
    json_write_float(out, fmaxf(logprob, LOWEST_LOGPROB));
}

/* Leaves the object open. A hidden token has no bytes, so that the entries' bytes join up to the text. */
static void open_chat_entry(struct openai_reply *reply, struct token_logprob entry, bool hidden,
                            struct buffer *out)
{
    buffer_append_string(out, "{\"token\":");
    write_token(reply, entry.token, out);
    buffer_append_string(out, ",\"logprob\":");
    write_logprob(entry.logprob, out);
    buffer_append_string(out, ",\"bytes\":[");
    for (size_t i = 0; !hidden && i < reply->scratch.length; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (unsigned char)reply->scratch.data[i]);
    buffer_append_byte(out, ']');
}

static void add_chat_logprobs(struct openai_reply *reply, struct openai_choice *choice,
                              const struct generation_event *event)
{
    const struct sample *sample = event->sample;
    struct buffer *out = next_item(&choice->entries);
    open_chat_entry(reply, sample->chosen, event->hidden, out);
    buffer_append_string(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < sample->top_count; i++) {
        open_chat_entry(reply, sample->top[i], false, out);
        buffer_append_string(out, i + 1 < sample->top_count ? "}," : "}");
    }
    buffer_append_string(out, "]}");
}

static void write_pair(struct openai_reply *reply, struct token_logprob entry, struct buffer *out)
{
    if (out->data[out->length - 1] != '{')
        buffer_append_byte(out, ',');
    write_token(reply, entry.token, out);
    buffer_append_byte(out, ':');
    write_logprob(entry.logprob, out);
}

static void add_completion_logprobs(struct openai_reply *reply, struct openai_choice *choice,
                                    const struct generation_event *event)
{
    const struct sample *sample = event->sample;
    write_token(reply, sample->chosen.token, next_item(&choice->tokens));
    write_logprob(sample->chosen.logprob, next_item(&choice->token_logprobs));
    buffer_printf(next_item(&choice->text_offsets), "%zu", choice->characters);
    for (size_t i = 0; !event->hidden && i < reply->scratch.length; i++)
        choice->characters += (reply->scratch.data[i] & 0xC0) != 0x80;

    /* The chosen token is always listed, as in OpenAI's API. */
    bool listed = false;
    buffer_append_byte(next_item(&choice->entries), '{');
    for (int32_t i = 0; i < sample->top_count; i++) {
        write_pair(reply, sample->top[i], &choice->entries);
        listed |= sample->top[i].token == sample->chosen.token;
    }
    if (!listed)
        write_pair(reply, sample->chosen, &choice->entries);
    buffer_append_byte(&choice->entries, '}');
}

void openai_choice_add(struct openai_reply *reply, struct openai_choice *choice,
                       const struct generation_event *event)
{
    choice->finish = event->finish;
    buffer_append(&choice->text, event->text, event->text_length);
    if (reply->request->return_token_ids)
        buffer_printf(next_item(&choice->token_ids), "%d", event->sample->chosen.token);
    if (reply->request->sampling.logprobs != SAMPLING_NO_LOGPROBS)
        (reply->request->chat ? add_chat_logprobs : add_completion_logprobs)(reply, choice, event);
}

void openai_choice_free(struct openai_choice *choice)
{
    struct buffer *const buffers[] = {&choice->text,   &choice->token_ids,      &choice->entries,
                                      &choice->tokens, &choice->token_logprobs, &choice->text_offsets};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_free(buffers[i]);
}

/* Writes `before`, then the items in brackets, and empties them. */
static void drain_list(const char *before, struct buffer *items, struct buffer *out)
{
    buffer_append_string(out, before);
    buffer_append_byte(out, '[');
    buffer_append(out, items->data, items->length);
    buffer_append_byte(out, ']');
    buffer_truncate(items, 0);
}

static void write_logprobs(const struct openai_request *request, struct openai_choice *choice,
                           struct buffer *out)
{
    if (request->sampling.logprobs == SAMPLING_NO_LOGPROBS) {
        buffer_append_string(out, "null");
        return;
    }
    if (request->chat) {
        drain_list("{\"refusal\":null,\"content\":", &choice->entries, out);
    } else {
        drain_list("{\"tokens\":", &choice->tokens, out);
        drain_list(",\"token_logprobs\":", &choice->token_logprobs, out);
        drain_list(",\"top_logprobs\":", &choice->entries, out);
        drain_list(",\"text_offset\":", &choice->text_offsets, out);
    }
    buffer_append_byte(out, '}');
}

static void write_prompt_ids(const struct token_list *prompt, struct buffer *out)
{
    buffer_append_string(out, ",\"prompt_token_ids\":[");
    for (size_t i = 0; i < prompt->count; i++)
        buffer_printf(out, "%s%d", i ? "," : "", prompt->items[i]);
    buffer_append_byte(out, ']');
}

static void write_choice(const struct openai_request *request, struct openai_choice *choice,
                         struct buffer *out)
{
    /* The role comes with the first token: a chunk before it would pass for the first token in benchmarks. */
    const char *before_text = !request->chat ? "\"text\":"
                              : !request->stream
                                  ? "\"message\":{\"role\":\"assistant\",\"refusal\":null,\"content\":"
                              : choice->was_written ? "\"delta\":{\"content\":"
                                                    : "\"delta\":{\"role\":\"assistant\",\"content\":";
    buffer_printf(out, "{\"index\":%d,%s", choice->index, before_text);
    json_write_bytes(out, choice->text.data, choice->text.length);
    buffer_truncate(&choice->text, 0);
    buffer_append_string(out, request->chat ? "},\"logprobs\":" : ",\"logprobs\":");
    write_logprobs(request, choice, out);
    if (request->return_token_ids)
        drain_list(",\"token_ids\":", &choice->token_ids, out);
    if (request->return_token_ids && !request->chat && !choice->was_written)
        write_prompt_ids(&request->prompts.items[choice->index / request->choices_per_prompt], out);
    buffer_append_string(out, ",\"finish_reason\":");
    buffer_append_string(out, choice->finish == FINISH_NONE   ? "null}"
                              : choice->finish == FINISH_STOP ? "\"stop\"}"
                                                              : "\"length\"}");
    choice->was_written = true;
}

void openai_reply_write(struct openai_reply *reply, struct openai_choice *choices, size_t count,
                        const struct openai_usage *usage, struct buffer *out)
{
    const struct openai_request *request = reply->request;
    buffer_append(out, reply->opening.data, reply->opening.length);
    if (request->return_token_ids && request->chat && count > 0 && !choices->was_written)
        write_prompt_ids(request->prompts.items, out);
    buffer_append_string(out, ",\"choices\":[");
    for (size_t i = 0; i < count; i++) {
        buffer_append_string(out, i ? "," : "");
        write_choice(request, &choices[i], out);
    }
    buffer_append_byte(out, ']');
    if (usage)
        buffer_printf(out,
                      ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                      ",\"total_tokens\":%" PRId64 ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64
                      "}}",
                      usage->prompt_tokens, usage->completion_tokens,
                      usage->prompt_tokens + usage->completion_tokens, usage->cached_tokens);
    else if (request->include_usage)
        buffer_append_string(out, ",\"usage\":null");
    buffer_append_byte(out, '}');
}
