#include "coordinator/api/tgi_tokens.h"

const char *tgi_finish_reason(const struct choice *choice)
{
    if (choice->finish == FINISH_ABORTED)
        return "abort";
    return choice->finish == FINISH_LENGTH ? "length" : choice->stop_string ? "stop_sequence" : "eos_token";
}

/* Without `text`, the token's own bytes stand for it. The object is left open before its logprob. */
static void open_token(const struct choice *choice, int32_t token, const char *text, size_t length,
                       struct buffer *out)
{
    const struct tokenizer *tokenizer = choice->inference->request.model->tokenizer;
    struct buffer bytes = {0};
    if (!text && tokenizer)
        tokenizer_token_bytes(tokenizer, token, &bytes);
    buffer_printf(out, "{\"id\":%d,\"text\":", token);
    json_write_bytes(out, text ? text : bytes.data, text ? length : bytes.length);
    buffer_append_string(out, ",\"logprob\":");
    buffer_free(&bytes);
}

static void close_token(float logprob, bool special, struct buffer *out)
{
    api_write_logprob(out, logprob);
    buffer_append_string(out, special ? ",\"special\":true}" : ",\"special\":false}");
}

/* The texts of the tokens that are not special join up to the reply. */
void tgi_write_token(const struct choice *choice, size_t index, struct buffer *out)
{
    const struct output_token *token = &choice->tokens.items[index];
    size_t length = token->text_end - token->text_start;
    bool special = token->hidden && length == 0;
    open_token(choice, token->chosen.token, special ? NULL : buffer_text(&choice->text) + token->text_start,
               length, out);
    close_token(token->chosen.logprob, special, out);
}

/* Every event must have a token. That of an abort stands only for the text that was held back. */
void tgi_write_newest_token(const struct choice *choice, struct buffer *out)
{
    if (choice->finish != FINISH_ABORTED) {
        tgi_write_token(choice, choice->tokens.count - 1, out);
        return;
    }
    size_t length = choice->text.length - choice->newest_text;
    open_token(choice, 0, buffer_text(&choice->text) + choice->newest_text, length, out);
    close_token(0, length == 0, out);
}

void tgi_write_tokens(const struct choice *choice, struct buffer *out)
{
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < choice->tokens.count; i++)
        tgi_write_token(choice, i, api_next_item(out));
    buffer_append_byte(out, ']');
}

void tgi_write_top_tokens(const struct choice *choice, size_t index, struct buffer *out)
{
    const struct tokenizer *tokenizer = choice->inference->request.model->tokenizer;
    struct range top = choice->tokens.items[index].top;
    buffer_append_byte(out, '[');
    for (int32_t i = top.first; i < top.first + top.count; i++) {
        struct token_logprob pair = choice->top.items[i];
        open_token(choice, pair.token, NULL, 0, api_next_item(out));
        close_token(pair.logprob, tokenizer && tokenizer_is_special(tokenizer, pair.token), out);
    }
    buffer_append_byte(out, ']');
}

void tgi_write_prefill(const struct choice *choice, struct buffer *out)
{
    const struct prompt *prompt = choice->prompt;
    bool scored = choice->inference->request.prompt_logprobs != SAMPLING_NO_LOGPROBS && prompt->scores;
    buffer_append_byte(out, '[');
    for (size_t i = 0; scored && i < prompt->tokens.count; i++) {
        open_token(choice, prompt->tokens.items[i], NULL, 0, api_next_item(out));
        if (i == 0)
            buffer_append_string(out, "null");
        else
            api_write_logprob(out, prompt->scores[i - 1].chosen.logprob);
        buffer_append_byte(out, '}');
    }
    buffer_append_byte(out, ']');
}
