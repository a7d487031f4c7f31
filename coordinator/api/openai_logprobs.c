#include "coordinator/api/openai_logprobs.h"

#include "base/utf8.h"

/* A token, and the likeliest alternatives to it. */
struct entry {
    struct token_logprob chosen;
    const struct token_logprob *top;
    int32_t top_count;
    bool scored; /* false for a prompt's first token, and for all of an aborted one's */
    bool hidden;
};

static struct entry output_entry(const struct choice *choice, size_t index)
{
    const struct output_token *token = &choice->tokens.items[index];
    return (struct entry){token->chosen, token->top.count ? choice->top.items + token->top.first : NULL,
                          token->top.count, true, token->hidden};
}

static struct entry prompt_entry(const struct prompt *prompt, size_t index, int32_t top_count)
{
    if (index == 0 || !prompt->scores)
        return (struct entry){.chosen.token = prompt->tokens.items[index]};
    const struct sample *score = &prompt->scores[index - 1];
    return (struct entry){score->chosen, score->top, MIN(score->top_count, top_count), true, false};
}

static bool is_listed(struct entry entry)
{
    for (int32_t i = 0; i < entry.top_count; i++)
        if (entry.top[i].token == entry.chosen.token)
            return true;
    return false;
}

static const struct buffer *bytes_of(struct openai_inference *self, int32_t token)
{
    buffer_truncate(&self->scratch, 0);
    if (self->inference.request.model->tokenizer)
        tokenizer_token_bytes(self->inference.request.model->tokenizer, token, &self->scratch);
    return &self->scratch;
}

/* Writes the token as a JSON string, and returns its bytes. */
static const struct buffer *write_token(struct openai_inference *self, int32_t token, struct buffer *out)
{
    const struct buffer *bytes = bytes_of(self, token);
    if (self->tokens_as_ids || bytes->length == 0) {
        buffer_printf(out, "\"token_id:%d\"", token);
    } else if (self->chat || utf8_valid_prefix(bytes->data, bytes->length) == bytes->length) {
        json_write_bytes(out, bytes->data, bytes->length);
    } else {
        /* Completions use tokens as keys, so parts of characters must stay distinct. This is OpenAI's
         * spelling. */
        buffer_append_string(out, "\"bytes:");
        for (size_t i = 0; i < bytes->length; i++)
            buffer_printf(out, "\\\\x%02x", (unsigned char)bytes->data[i]);
        buffer_append_byte(out, '"');
    }
    return bytes;
}

/* Leaves the object open. A hidden token has no bytes, so that the entries' bytes join up to the text. */
static void open_chat_entry(struct openai_inference *self, struct token_logprob entry, bool hidden,
                            struct buffer *out)
{
    buffer_append_string(api_next_item(out), "{\"token\":");
    const struct buffer *bytes = write_token(self, entry.token, out);
    buffer_append_string(out, ",\"logprob\":");
    api_write_logprob(out, entry.logprob);
    buffer_append_string(out, ",\"bytes\":[");
    for (size_t i = 0; !hidden && i < bytes->length; i++)
        buffer_printf(api_next_item(out), "%d", (unsigned char)bytes->data[i]);
    buffer_append_byte(out, ']');
}

void openai_write_chat_logprobs(struct openai_inference *self, const struct choice *choice, size_t first,
                                struct buffer *out)
{
    buffer_append_string(out, "{\"refusal\":[],\"content\":[");
    for (size_t index = first; index < choice->tokens.count; index++) {
        struct entry entry = output_entry(choice, index);
        open_chat_entry(self, entry.chosen, entry.hidden, out);
        buffer_append_string(out, ",\"top_logprobs\":[");
        for (int32_t i = 0; i < entry.top_count; i++) {
            open_chat_entry(self, entry.top[i], false, out);
            buffer_append_byte(out, '}');
        }
        buffer_append_string(out, "]}");
    }
    buffer_append_string(out, "]}");
}

/* A completion's logprobs are four parallel lists. */
struct columns {
    struct buffer tokens, logprobs, tops, offsets;
};

static void write_pair(struct openai_inference *self, struct token_logprob pair, struct buffer *out)
{
    write_token(self, pair.token, api_next_item(out));
    buffer_append_byte(out, ':');
    api_write_logprob(out, pair.logprob);
}

static void add_row(struct openai_inference *self, struct entry entry, size_t offset, struct columns *columns)
{
    write_token(self, entry.chosen.token, api_next_item(&columns->tokens));
    buffer_printf(api_next_item(&columns->offsets), "%zu", offset);
    if (!entry.scored) {
        buffer_append_string(api_next_item(&columns->logprobs), "null");
        buffer_append_string(api_next_item(&columns->tops), "null");
        return;
    }
    api_write_logprob(api_next_item(&columns->logprobs), entry.chosen.logprob);
    buffer_append_byte(api_next_item(&columns->tops), '{');
    for (int32_t i = 0; i < entry.top_count; i++)
        write_pair(self, entry.top[i], &columns->tops);
    if (!is_listed(entry))
        write_pair(self, entry.chosen, &columns->tops);
    buffer_append_byte(&columns->tops, '}');
}

static size_t count_characters(const char *text, size_t length)
{
    size_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += (text[i] & 0xC0) != 0x80;
    return count;
}

/* How many of the `left` bytes of `text` belong to this token. The tokenizer may have put a special token or
 * a space before the text. */
static size_t echoed_length(struct openai_inference *self, int32_t token, const char *text, size_t left)
{
    const struct buffer *bytes = bytes_of(self, token);
    if (bytes->length == 0 || (bytes->length <= left && memcmp(text, bytes->data, bytes->length) == 0))
        return bytes->length;
    if (tokenizer_is_special(self->inference.request.model->tokenizer, token))
        return 0;
    return MIN(bytes->length - (bytes->data[0] == ' '), left);
}

/* Returns the length of the prompt's text in characters. */
static size_t add_prompt_rows(struct openai_inference *self, const struct prompt *prompt,
                              struct columns *columns)
{
    const char *text = buffer_text(&prompt->text);
    size_t at = 0;
    size_t characters = 0;
    for (size_t i = 0; i < prompt->tokens.count; i++) {
        add_row(self, prompt_entry(prompt, i, self->inference.request.logprobs), characters, columns);
        size_t length = echoed_length(self, prompt->tokens.items[i], text + at, prompt->text.length - at);
        characters += count_characters(text + at, length);
        at += length;
    }
    return count_characters(text, prompt->text.length);
}

void openai_write_completion_logprobs(struct openai_inference *self, const struct choice *choice,
                                      size_t first, size_t *characters, struct buffer *out)
{
    struct columns columns = {0};
    buffer_append_string(&columns.tokens, "{\"tokens\":[");
    buffer_append_string(&columns.logprobs, "],\"token_logprobs\":[");
    buffer_append_string(&columns.tops, "],\"top_logprobs\":[");
    buffer_append_string(&columns.offsets, "],\"text_offset\":[");
    if (self->inference.request.echo && first == 0)
        *characters = add_prompt_rows(self, choice->prompt, &columns);
    for (size_t index = first; index < choice->tokens.count; index++) {
        struct entry entry = output_entry(choice, index);
        add_row(self, entry, *characters, &columns);
        const struct buffer *bytes = bytes_of(self, entry.chosen.token);
        *characters += entry.hidden ? 0 : count_characters(bytes->data, bytes->length);
    }

    struct buffer *const lists[] = {&columns.tokens, &columns.logprobs, &columns.tops, &columns.offsets};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        buffer_append(out, lists[i]->data, lists[i]->length);
        buffer_free(lists[i]);
    }
    buffer_append_string(out, "]}");
}

/* Rank 0 means unknown: the token is less likely than all that are listed. */
static void write_ranked(struct openai_inference *self, struct token_logprob pair, int32_t rank,
                         struct buffer *out)
{
    buffer_printf(api_next_item(out), "\"%d\":{\"logprob\":", pair.token);
    api_write_logprob(out, pair.logprob);
    if (rank)
        buffer_printf(out, ",\"rank\":%d,\"decoded_token\":", rank);
    else
        buffer_append_string(out, ",\"rank\":null,\"decoded_token\":");
    write_token(self, pair.token, out);
    buffer_append_byte(out, '}');
}

void openai_write_prompt_logprobs(struct openai_inference *self, const struct prompt *prompt,
                                  struct buffer *out)
{
    if (!prompt->scores) {
        buffer_append_string(out, "null");
        return;
    }
    buffer_append_string(out, "[null");
    for (size_t index = 1; index < prompt->tokens.count; index++) {
        struct entry entry = prompt_entry(prompt, index, self->prompt_logprobs);
        buffer_append_string(out, ",{");
        if (!is_listed(entry))
            write_ranked(self, entry.chosen, 0, out);
        for (int32_t i = 0; i < entry.top_count; i++)
            write_ranked(self, entry.top[i], i + 1, out);
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, ']');
}
