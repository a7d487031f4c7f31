#include "coordinator/api/prediction.h"

#include <string.h>

#include "coordinator/api/prompt.h"

static bool join_parts(const cJSON *content, struct buffer *text, struct error *error)
{
    if (cJSON_IsString(content))
        json_unpack_text(text, content->valuestring);
    else if (!cJSON_IsArray(content))
        return FAIL(error, "prediction.content must be a string, or a list of text parts or of token ids");
    for (const cJSON *part = content->child; part; part = part->next) {
        const char *piece = json_get_string(part, "text");
        if (!piece)
            return FAIL(error, "each part of prediction.content needs a string `text`");
        json_unpack_text(text, piece);
    }
    return true;
}

bool prediction_read(struct request *request, const cJSON *value, struct error *error)
{
    const char *type = json_get_string(value, "type");
    if (!type || strcmp(type, "content") != 0)
        return FAIL(error, "prediction must be an object whose type is \"content\"");
    const cJSON *content = json_get(value, "content");
    struct token_list *tokens = &request->prediction;
    struct buffer text = {0};
    tokens->count = 0;
    bool ok = cJSON_IsArray(content) && cJSON_IsNumber(content->child)
                  ? prompt_from_ids(request->model, content, "prediction.content", tokens, error)
                  : join_parts(content, &text, error) &&
                        prompt_from_bytes(request->model, &text, false, tokens, error);
    buffer_free(&text);
    request->generation.prediction = tokens->items;
    request->generation.prediction_length = (int32_t)MIN(tokens->count, (size_t)request->model->max_context);
    return ok;
}
