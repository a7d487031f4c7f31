#include "model/tasks/sentence_modules.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/families/family.h"

#define MODULES "modules.json"

struct reading {
    const char *folder;
    struct model_config *model;
    struct task_settings *settings;
    const char *path; /* of the module being read */
};

typedef bool config_reader(struct reading *reading, const cJSON *config, struct error *error);

/* Classes have moved between packages, so only the last part of the path counts. */
static const char *class_name(const char *path)
{
    return !path ? "" : strrchr(path, '.') ? strrchr(path, '.') + 1 : path;
}

static bool read_file(struct reading *reading, const char *name, config_reader *read, struct error *error)
{
    cJSON *config = json_parse_file(reading->folder, name, error);
    if (!config)
        return false;
    bool ok = read(reading, config, error);
    if (!ok)
        error_prefix(error, "%s/%s", reading->folder, name);
    cJSON_Delete(config);
    return ok;
}

static bool read_module_config(struct reading *reading, config_reader *read, struct error *error)
{
    const char *path = reading->path;
    if (!*path || *path == '.' || strchr(path, '/') || strlen(path) >= TASK_FOLDER_BYTES)
        return FAIL(error, "%s/" MODULES " has the path \"%.80s\"; it must name a folder beside that file",
                    reading->folder, path);
    char *name = file_join(path, "config.json");
    bool ok = read_file(reading, name, read, error);
    free(name);
    return ok;
}

static bool refuse_others(const cJSON *object, const char *known, struct error *error)
{
    for (const cJSON *member = cJSON_IsObject(object) ? object->child : NULL; member; member = member->next)
        if (!cJSON_IsNull(member) && strcmp(member->string, known) != 0)
            return FAIL(error, "%s.%.60s is not supported", object->string, member->string);
    return true;
}

static bool read_transformer(struct reading *reading, const cJSON *config, struct error *error)
{
    static const char *const refused[] = {"query_length", "document_length", "query_expansion"};
    struct task_settings *settings = reading->settings;
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (json_get(config, refused[i]))
            return FAIL(error, "%s is not supported", refused[i]);
    const cJSON *message = json_get(json_get(config, "modality_config"), "message");
    const char *format = json_get_string(message, "format");
    if (format && strcmp(format, "flat") != 0)
        return FAIL(error, "the message format %.40s is not supported; only flat is", format);
    const cJSON *processing = json_get(config, "processing_kwargs");
    settings->texts_use_template = settings->pairs_use_template = message;
    settings->template_variables = cJSON_Duplicate(json_get(processing, "chat_template"), true);
    return refuse_others(processing, "chat_template", error) &&
           json_read_int32(config, "max_seq_length", 1, INT32_MAX, &settings->max_tokens, error) &&
           json_read_bool(config, "do_lower_case", &settings->lower_case, error);
}

static bool read_transformer_file(struct reading *reading, struct error *error)
{
    static const char *const names[] = {"sentence_bert_config.json", "sentence_roberta_config.json",
                                        "sentence_distilbert_config.json", "sentence_camembert_config.json",
                                        "sentence_xlm-roberta_config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (file_exists(reading->folder, names[i]))
            return read_file(reading, names[i], read_transformer, error);
    return true;
}

/* In the order in which sentence-transformers joins the vectors of several flags. */
static const struct {
    enum pooling pooling;
    const char *name;
    const char *flag;
} poolings[TASK_MAX_POOLINGS] = {
    {POOLING_FIRST, "cls", "pooling_mode_cls_token"},
    {POOLING_MAX, "max", "pooling_mode_max_tokens"},
    {POOLING_MEAN, "mean", "pooling_mode_mean_tokens"},
    {POOLING_MEAN_ROOT, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {POOLING_WEIGHTED_MEAN, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {POOLING_LAST, "lasttoken", "pooling_mode_lasttoken"},
};

static bool add_pooling(struct task_config *task, const char *name, struct error *error)
{
    for (size_t i = 0; name && i < COUNT_OF(poolings); i++) {
        if (strcmp(name, poolings[i].name) == 0 && task->pooling_count < TASK_MAX_POOLINGS) {
            task->poolings[task->pooling_count++] = poolings[i].pooling;
            return true;
        }
    }
    return FAIL(error,
                "pooling_mode has %.40s; it takes up to six of cls, max, mean, mean_sqrt_len_tokens, "
                "weightedmean and lasttoken",
                name ? name : "something that is no name");
}

static bool read_pooling(struct reading *reading, const cJSON *config, struct error *error)
{
    struct task_config *task = &reading->model->task;
    const cJSON *modes = json_get(config, "pooling_mode");
    bool list = cJSON_IsArray(modes);
    task->pooling_count = 0;
    for (const cJSON *mode = list ? modes->child : modes; mode; mode = list ? mode->next : NULL)
        if (!add_pooling(task, cJSON_GetStringValue(mode), error))
            return false;
    for (size_t i = 0; !modes && i < COUNT_OF(poolings); i++)
        if (cJSON_IsTrue(json_get(config, poolings[i].flag)))
            task->poolings[task->pooling_count++] = poolings[i].pooling;
    if (task->pooling_count == 0)
        task->poolings[task->pooling_count++] = POOLING_MEAN;
    reading->settings->skips_prompt = cJSON_IsFalse(json_get(config, "include_prompt"));
    return true;
}

static bool read_dense(struct reading *reading, const cJSON *config, struct error *error)
{
    static const char *const activations[] = {[DENSE_IDENTITY] = "Identity",
                                              [DENSE_TANH] = "Tanh",
                                              [DENSE_RELU] = "ReLU",
                                              [DENSE_GELU] = "GELU",
                                              [DENSE_SIGMOID] = "Sigmoid"};
    struct task_config *task = &reading->model->task;
    if (task->dense_count == TASK_MAX_DENSE_LAYERS)
        return FAIL(error, "more than %d Dense modules are not supported", TASK_MAX_DENSE_LAYERS);
    struct dense_config *dense = &task->dense[task->dense_count++];
    *dense = (struct dense_config){.bias = true};
    memcpy(dense->folder, reading->path, strlen(reading->path));

    const char *activation = "Tanh";
    if (!json_read_int32(config, "in_features", 1, CONFIG_MAX_WIDTH, &dense->inputs, error) ||
        !json_read_int32(config, "out_features", 1, CONFIG_MAX_WIDTH, &dense->outputs, error) ||
        !json_read_bool(config, "bias", &dense->bias, error) ||
        !json_read_bool(config, "use_residual", &dense->residual, error) ||
        !json_read_string(config, "activation_function", &activation, error))
        return false;
    if (dense->inputs == 0 || dense->outputs == 0)
        return FAIL(error, "it needs in_features and out_features");
    for (dense->activation = 0; dense->activation < COUNT_OF(activations); dense->activation++)
        if (strcmp(class_name(activation), activations[dense->activation]) == 0)
            return true;
    return FAIL(error,
                "the activation %.80s is not supported; supported: Identity, Tanh, ReLU, GELU, Sigmoid",
                activation);
}

static bool read_logit_score(struct reading *reading, const cJSON *config, struct error *error)
{
    int32_t *tokens = reading->model->task.compared_tokens;
    int32_t last = reading->model->vocabulary_size - 1;
    reading->settings->has_logit_score = true;
    reading->settings->compared_count = json_get(config, "false_token_id") ? 2 : 1;
    return (json_get(config, "true_token_id") || FAIL(error, "it needs true_token_id")) &&
           json_read_int32(config, "true_token_id", 0, last, &tokens[0], error) &&
           json_read_int32(config, "false_token_id", 0, last, &tokens[1], error);
}

bool sentence_modules_read_activation(const char *name, struct task_settings *settings, struct error *error)
{
    if (!name)
        return true;
    settings->reranks = true;
    settings->activates = strcmp(class_name(name), "Sigmoid") == 0;
    return settings->activates || strcmp(class_name(name), "Identity") == 0 ||
           FAIL(error, "the cross-encoder's activation %.80s is not supported; only Sigmoid and Identity are",
                name);
}

static bool read_model_settings(struct reading *reading, const cJSON *config, struct error *error)
{
    struct task_settings *settings = reading->settings;
    const cJSON *prompts = json_get(config, "prompts");
    const char *name = json_get_string(config, "default_prompt_name");
    settings->prompts = cJSON_IsObject(prompts) ? cJSON_Duplicate(prompts, true) : NULL;
    settings->default_prompt = name ? json_get_string(settings->prompts, name) : NULL;
    if (name && !settings->default_prompt)
        return FAIL(error, "default_prompt_name is %.60s, which prompts lacks", name);
    const struct task_config *task = &reading->model->task;
    if (task->kind == TASK_EMBED)
        return json_read_int32(config, "truncate_dim", 1, INT32_MAX, &settings->dimensions, error);
    return (task->kind == TASK_CLASSIFY && task->outputs > 1) ||
           sentence_modules_read_activation(json_get_string(config, "activation_fn"), settings, error);
}

/* The order is Transformer, Pooling, any number of Dense, and Normalize. */
static bool read_embedding_module(struct reading *reading, const char *type, const char *previous,
                                  struct error *error)
{
    bool follows_vector = strcmp(previous, "Pooling") == 0 || strcmp(previous, "Dense") == 0;
    reading->settings->activates = strcmp(type, "Normalize") == 0;
    if (strcmp(type, "Pooling") == 0 && strcmp(previous, "Transformer") == 0)
        return read_module_config(reading, read_pooling, error);
    if (strcmp(type, "Dense") == 0 && follows_vector)
        return read_module_config(reading, read_dense, error);
    return (strcmp(type, "Normalize") == 0 && follows_vector) ||
           FAIL(error,
                "%s/" MODULES " has %.60s after %.60s, which is not supported; supported: Transformer, "
                "Pooling, any Dense modules and Normalize, in that order",
                reading->folder, type, previous);
}

static bool read_modules(struct reading *reading, const cJSON *modules, struct error *error)
{
    enum task_kind kind = reading->model->task.kind;
    const char *previous = NULL;
    for (const cJSON *module = modules->child; module; module = module->next) {
        const char *type = class_name(json_get_string(module, "type"));
        reading->path = json_get_string(module, "path") ? json_get_string(module, "path") : "";
        bool ok = true;
        if (strcmp(type, "Dropout") == 0)
            continue;
        if (!previous && (strcmp(type, "Transformer") != 0 || *reading->path))
            ok = FAIL(error,
                      "%s/" MODULES " starts with %.60s in \"%.60s\"; only a Transformer in the folder "
                      "itself is supported",
                      reading->folder, type, reading->path);
        else if (!previous)
            ok = read_transformer_file(reading, error);
        else if (strcmp(type, "LogitScore") == 0)
            ok = kind != TASK_COMPARE_TOKENS || read_module_config(reading, read_logit_score, error);
        else if (kind == TASK_EMBED)
            ok = read_embedding_module(reading, type, previous, error);
        if (!ok)
            return false;
        previous = type;
    }
    return true;
}

bool sentence_modules_read(const char *folder, struct model_config *model, struct task_settings *settings,
                           struct error *error)
{
    static const char general[] = "config_sentence_transformers.json";
    cJSON *modules;
    if (!json_parse_optional_file(folder, MODULES, &modules, error))
        return false;
    struct reading reading = {.folder = folder, .model = model, .settings = settings};
    bool ok = !modules ||
              (read_modules(&reading, modules, error) &&
               (!file_exists(folder, general) || read_file(&reading, general, read_model_settings, error)));
    cJSON_Delete(modules);
    return ok;
}

static bool check_model_type(const char *folder, const char *expected, struct error *error)
{
    cJSON *config;
    if (!json_parse_optional_file(folder, "config_sentence_transformers.json", &config, error))
        return false;
    const char *type = json_get_string(config, "model_type");
    bool ok =
        !type || strcmp(type, expected) == 0 ||
        FAIL(error, "%s is a sentence-transformers %.60s with modules that are not supported", folder, type);
    cJSON_Delete(config);
    return ok;
}

bool sentence_modules_detect(const char *folder, enum task_choice *choice, struct error *error)
{
    cJSON *modules;
    if (!json_parse_optional_file(folder, MODULES, &modules, error))
        return false;
    bool ok = !modules || cJSON_IsArray(modules) || FAIL(error, "%s/" MODULES " must be a list", folder);
    *choice = TASK_CHOICE_AUTO;
    if (ok && modules && cJSON_GetArraySize(modules) > 1) {
        bool scores = strcmp(class_name(json_get_string(modules->child->next, "type")), "LogitScore") == 0;
        *choice = scores ? TASK_CHOICE_YES_NO : TASK_CHOICE_EMBED;
        ok = check_model_type(folder, scores ? "CrossEncoder" : "SentenceTransformer", error);
    }
    cJSON_Delete(modules);
    return ok;
}
