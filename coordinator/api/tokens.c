/* /tokenize, /detokenize and /tokenizer_info, as vLLM has them. A worker writes the whole reply. */
#include <stdlib.h>

#include "base/file.h"
#include "coordinator/api/openai_chat.h"
#include "coordinator/api/prompt.h"
#include "coordinator/api/routes.h"

static void write_tokens(struct buffer *out, const struct served_model *model,
                         const struct token_list *tokens, bool with_names)
{
    buffer_printf(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", tokens->count, model->max_context);
    api_write_token_ids(out, tokens);
    buffer_printf(out, ",\"token_strs\":%s", with_names ? "[" : "null");
    struct buffer name = {0};
    for (size_t i = 0; with_names && i < tokens->count; i++) {
        buffer_truncate(&name, 0);
        tokenizer_token_name(model->tokenizer, tokens->items[i], &name);
        buffer_append_string(out, i ? "," : "");
        json_write_bytes(out, name.data, name.length);
    }
    buffer_append_string(out, with_names ? "]}" : "}");
    buffer_free(&name);
}

static void *tokenize(const struct api_input *input, struct api_error *failure)
{
    const struct served_model *model = input->model;
    cJSON *body = input->body;
    struct error *error = &failure->error;
    const cJSON *prompt = json_get(body, "prompt");
    struct token_list tokens = {0};
    struct prompt_images images = {0};
    bool with_names = false;
    bool ok = json_read_bool(body, "return_token_strs", &with_names, error);
    if (ok && json_get(body, "messages"))
        ok = openai_chat_tokenize(model, body, &tokens, &images, error);
    else if (ok)
        ok = cJSON_IsString(prompt) ? prompt_from_text(model, body, prompt, &tokens, error)
                                    : FAIL(error, "send a string in prompt, or messages");

    struct buffer *reply = ok ? memory_new(1, sizeof *reply) : NULL;
    if (reply)
        write_tokens(reply, model, &tokens, with_names);
    prompt_images_free(&images);
    free(tokens.items);
    return reply;
}

static void *detokenize(const struct api_input *input, struct api_error *failure)
{
    const struct served_model *model = input->model;
    struct token_list tokens = {0};
    struct buffer *reply = NULL;
    if (prompt_require_tokenizer(model, &failure->error) &&
        prompt_from_ids(model, json_get(input->body, "tokens"), "tokens", &tokens, &failure->error)) {
        struct buffer text = {0};
        prompt_to_text(model, &tokens, &text);
        reply = memory_new(1, sizeof *reply);
        buffer_append_string(reply, "{\"prompt\":");
        json_write_bytes(reply, text.data, text.length);
        buffer_append_byte(reply, '}');
        buffer_free(&text);
    }
    free(tokens.items);
    return reply;
}

static void *describe(const struct api_input *input, struct api_error *failure)
{
    static const char name[] = "tokenizer_config.json";
    const struct served_model *model = input->model;
    cJSON *config = NULL;
    if (!prompt_require_tokenizer(model, &failure->error) ||
        (file_exists(model->tokenizer_folder, name) &&
         !(config = json_parse_file(model->tokenizer_folder, name, &failure->error))))
        return NULL;
    struct buffer *reply = memory_new(1, sizeof *reply);
    buffer_append_byte(reply, '{');
    for (const cJSON *member = config && cJSON_IsObject(config) ? config->child : NULL; member;
         member = member->next) {
        if (cJSON_IsNull(member) || strcmp(member->string, "chat_template") == 0)
            continue;
        json_write_string(api_next_item(reply), member->string);
        buffer_append_byte(reply, ':');
        json_write_value(reply, member);
    }
    if (!json_get(config, "tokenizer_class"))
        buffer_append_string(api_next_item(reply), "\"tokenizer_class\":\"PreTrainedTokenizerFast\"");
    if (model->chat_template) {
        buffer_append_string(reply, ",\"chat_template\":");
        json_write_string(reply, chat_template_source(model->chat_template));
    }
    buffer_append_byte(reply, '}');
    cJSON_Delete(config);
    return reply;
}

void tokens_tokenize(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = tokenize, .finish = api_send_prepared};
    api_handle(api, exchange, &handler);
}

void tokens_detokenize(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {.prepare = detokenize, .finish = api_send_prepared};
    api_handle(api, exchange, &handler);
}

void tokens_describe_tokenizer(void *api, struct http_exchange *exchange)
{
    static const struct api_handler handler = {
        .prepare = describe, .finish = api_send_prepared, .ignores_body = true};
    api_handle(api, exchange, &handler);
}
