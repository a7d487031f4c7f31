/* The fields that every forward-only route takes. */
#include "coordinator/api/pooled/pooled.h"

static bool read_kept_tokens(struct request *request, const cJSON *value, struct error *error)
{
    struct pooled_inference *self = (struct pooled_inference *)request;
    int32_t context = request->model->max_context;
    int64_t kept;
    if (!json_to_integer(value, &kept) || kept < -1 || kept == 0 || kept > context)
        return FAIL(error, "%s must be from 1 to this model's limit of %d tokens, or -1 for that limit",
                    value->string, context);
    self->limit = kept < 0 ? context : (int32_t)kept;
    self->cutting = CUT_ALWAYS;
    return true;
}

static bool read_truncate(struct request *request, const cJSON *value, struct error *error)
{
    ((struct pooled_inference *)request)->cutting = cJSON_IsTrue(value) ? CUT_ALWAYS : CUT_NEVER;
    return cJSON_IsBool(value) || FAIL(error, "%s must be true or false", value->string);
}

/* Sets `*flag` if the value is the word `second`; it must be one of the two. */
static bool read_either(const cJSON *value, const char *first, const char *second, bool *flag,
                        struct error *error)
{
    const char *word = cJSON_IsString(value) ? value->valuestring : "";
    *flag = strcasecmp(word, second) == 0;
    return *flag || strcasecmp(word, first) == 0 ||
           FAIL(error, "%s must be %s or %s", value->string, first, second);
}

static bool read_side(struct request *request, const cJSON *value, struct error *error)
{
    return read_either(value, "right", "left", &((struct pooled_inference *)request)->cuts_left, error);
}

static bool read_encoding(struct request *request, const cJSON *value, struct error *error)
{
    return read_either(value, "float", "base64", &((struct pooled_inference *)request)->base64, error);
}

static bool read_endianness(struct request *request, const cJSON *value, struct error *error)
{
    (void)request;
    bool little;
    return read_either(value, "native", "little", &little, error);
}

static bool read_dimensions(struct request *request, const cJSON *value, struct error *error)
{
    const struct task_config *task = &request->model->task;
    int64_t dimensions;
    if (task->kind != TASK_EMBED)
        return FAIL(error, "dimensions is only for embeddings; leave it out");
    if (!json_to_integer(value, &dimensions) || dimensions < 1 || dimensions > task->outputs)
        return FAIL(error, "dimensions must be an integer from 1 to this model's %d", task->outputs);
    ((struct pooled_inference *)request)->dimensions = (int32_t)dimensions;
    return true;
}

static bool read_normalize(struct request *request, const cJSON *value, struct error *error)
{
    if (request->model->task.kind == TASK_EMBED)
        ((struct pooled_inference *)request)->activates = cJSON_IsTrue(value);
    return cJSON_IsBool(value) || FAIL(error, "normalize must be true or false");
}

static bool read_instruction(struct request *request, const cJSON *value, struct error *error)
{
    struct pooled_inference *self = (struct pooled_inference *)request;
    if (self->instruction_given)
        return FAIL(error, "send only one of instruction, prompt_name and input_type");
    self->instruction = cJSON_GetStringValue(value);
    self->instruction_given = true;
    return self->instruction || FAIL(error, "%s must be a string", value->string);
}

static bool read_prompt_name(struct request *request, const cJSON *value, struct error *error)
{
    struct pooled_inference *self = (struct pooled_inference *)request;
    const struct task_settings *settings = request->model->settings;
    if (!read_instruction(request, value, error))
        return false;
    self->instruction = task_settings_prompt(settings, value->valuestring);
    if (self->instruction)
        return true;
    struct buffer names = {0};
    for (const cJSON *prompt = settings->prompts ? settings->prompts->child : NULL; prompt;
         prompt = prompt->next)
        if (strcmp(prompt->string, "query") != 0 && strcmp(prompt->string, "document") != 0)
            buffer_printf(&names, ", %s", prompt->string);
    error_format(error, "%s is %.60s; this model's prompts are: query, document%s", value->string,
                 value->valuestring, buffer_text(&names));
    buffer_free(&names);
    return false;
}

static bool read_template_variables(struct request *request, const cJSON *value, struct error *error)
{
    ((struct pooled_inference *)request)->template_variables = value;
    return cJSON_IsObject(value) || FAIL(error, "chat_template_kwargs must be an object");
}

static const struct field shared_fields[] = {
    CUSTOM("truncate_prompt_tokens", read_kept_tokens),
    CUSTOM("truncate", read_truncate),
    CUSTOM("truncation_side", read_side),
    CUSTOM("truncation_direction", read_side),
    SWITCH("add_special_tokens", POOLED(add_special_tokens)),
    CUSTOM("instruction", read_instruction),
    CUSTOM("prompt_name", read_prompt_name),
    CUSTOM("input_type", read_prompt_name),
    CUSTOM("normalize", read_normalize),
    SWITCH("softmax", POOLED(activates)),
    SWITCH("activation", POOLED(activates)),
    SWITCH("use_activation", POOLED(activates)),
    CUSTOM("dimensions", read_dimensions),
    CUSTOM("encoding_format", read_encoding),
    CUSTOM("endianness", read_endianness),
    INTEGER("priority", IN_REQUEST(generation.priority), INT32_MIN, INT32_MAX),
    CUSTOM("cache_salt", field_read_cache_salt),
    CUSTOM("request_id", field_read_request_id),
    CUSTOM("chat_template_kwargs", read_template_variables),
    REFUSED("padding", "\"do_not_pad\""),
    REFUSED("max_tokens_per_doc", "0"),
    REFUSED("max_tokens_per_query", "0"),
    REFUSED("embed_dtype", "\"float32\""),
    REFUSED("chat_template", NULL),
    REFUSED("stream", NULL),
    REFUSED("images", NULL),
    REFUSED("audios", NULL),
    REFUSED("videos", NULL),
    {0},
};

static enum squash squash_of(const struct served_model *model)
{
    enum problem problem = model->settings->problem;
    if (problem == PROBLEM_REGRESSION)
        return SQUASH_NONE;
    bool independent =
        problem == PROBLEM_MULTI_LABEL || model->task.outputs == 1 || model->task.kind == TASK_COMPARE_TOKENS;
    return independent ? SQUASH_SIGMOID : SQUASH_SOFTMAX;
}

bool pooled_read_more_fields(struct pooled_inference *self, const struct field *own, const cJSON *object,
                             struct error *error)
{
    return fields_read_table(&self->inference.request, shared_fields, object, error) &&
           (!own || fields_read_table(&self->inference.request, own, object, error));
}

bool pooled_read_fields(struct pooled_inference *self, const struct field *own, const cJSON *body,
                        struct error *error)
{
    const struct served_model *model = self->inference.request.model;
    const struct task_settings *settings = model->settings;
    self->instruction = settings->default_prompt;
    self->add_special_tokens = true;
    self->limit = model->max_context;
    self->cuts_left = settings->cuts_left;
    self->activates = settings->activates;
    self->squash = squash_of(model);
    self->dimensions = model->task.kind == TASK_COMPARE_TOKENS ? 1
                       : settings->dimensions                  ? settings->dimensions
                                                               : model->task.outputs;
    return pooled_read_more_fields(self, own, body, error);
}
