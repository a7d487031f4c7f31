#include "model/tasks/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "model/tasks/detect.h"
#include "model/tasks/pooler_flag.h"
#include "model/tasks/sentence_modules.h"

#define MAX_LABELS (1 << 16)

static bool read_labels(const cJSON *config, struct task_config *task, struct task_settings *settings,
                        struct error *error)
{
    const cJSON *names = json_get(config, "id2label");
    task->outputs = cJSON_IsObject(names)                            ? cJSON_GetArraySize(names)
                    : task_architecture_is(config, "ForRewardModel") ? 1
                                                                     : 2;
    if (!json_read_int32(config, "num_labels", 1, MAX_LABELS, &task->outputs, error))
        return false;
    if (settings->adapter_labels && settings->adapter_labels != task->outputs) {
        task->outputs = settings->adapter_labels;
        task->head_from_adapters = true;
        names = NULL;
    }
    if (task->outputs < 1 || task->outputs > MAX_LABELS)
        return FAIL(error, "id2label has %d labels; it must have from 1 to %d", task->outputs, MAX_LABELS);
    settings->label_count = task->outputs;
    settings->labels = (char **)memory_new((size_t)task->outputs, sizeof(char *));
    for (const cJSON *name = names && cJSON_IsObject(names) ? names->child : NULL; name; name = name->next) {
        long index = strtol(name->string, NULL, 10);
        if (index >= 0 && index < task->outputs && cJSON_IsString(name) && !settings->labels[index])
            settings->labels[index] = memory_duplicate_string(name->valuestring);
    }
    for (int32_t i = 0; i < task->outputs; i++) {
        char plain[32];
        snprintf(plain, sizeof plain, "LABEL_%d", i);
        settings->labels[i] = settings->labels[i] ? settings->labels[i] : memory_duplicate_string(plain);
    }
    return true;
}

static bool read_problem(const cJSON *config, struct task_settings *settings, struct error *error)
{
    static const char *const names[] = {[PROBLEM_UNSTATED] = "",
                                        [PROBLEM_SINGLE_LABEL] = "single_label_classification",
                                        [PROBLEM_MULTI_LABEL] = "multi_label_classification",
                                        [PROBLEM_REGRESSION] = "regression"};
    const char *name = "";
    if (!json_read_string(config, "problem_type", &name, error))
        return false;
    for (settings->problem = 0; settings->problem < COUNT_OF(names); settings->problem++)
        if (strcmp(name, names[settings->problem]) == 0)
            return true;
    return FAIL(error, "problem_type is %.60s; it must be %s, %s or %s", name, names[PROBLEM_SINGLE_LABEL],
                names[PROBLEM_MULTI_LABEL], names[PROBLEM_REGRESSION]);
}

static bool read_head(const cJSON *config, struct task_config *task, struct task_settings *settings,
                      struct error *error)
{
    const char *activation = json_get_string(json_get(config, "sentence_transformers"), "activation_fn");
    activation = activation ? activation : json_get_string(config, "sbert_ce_default_activation_function");
    return read_labels(config, task, settings, error) && read_problem(config, settings, error) &&
           (task->outputs > 1 || sentence_modules_read_activation(activation, settings, error));
}

/* vLLM's classifier_from_token lists the false token first. The variables are ms-swift's. */
static bool name_compared_tokens(const cJSON *config, struct task_settings *settings, struct error *error)
{
    const char *names[2] = {getenv("GENERATIVE_RERANKER_POSITIVE_TOKEN"),
                            getenv("GENERATIVE_RERANKER_NEGATIVE_TOKEN")};
    const cJSON *listed = json_get(config, "classifier_from_token");
    if (settings->compared_count > 0 && !listed && !names[0] && !names[1])
        return true;
    names[0] = names[0] ? names[0] : "yes";
    names[1] = names[1] ? names[1] : "no";
    int32_t count = listed ? cJSON_GetArraySize(listed) : 2;
    for (int32_t i = 0; listed && i < MIN(count, 2); i++)
        names[i] = cJSON_GetStringValue(cJSON_GetArrayItem(listed, count - 1 - i));
    if (count < 1 || count > 2 || !names[0] || !names[1])
        return FAIL(error, "classifier_from_token must list one token, or two, such as [\"no\", \"yes\"]");
    settings->compared_count = count;
    for (int32_t i = 0; i < count; i++)
        settings->compared_names[i] = memory_duplicate_string(names[i]);
    return true;
}

static bool measure_embedding(struct model_config *model, const struct task_settings *settings,
                              struct error *error)
{
    struct task_config *task = &model->task;
    task->outputs = model->stack.hidden_size * MAX(task->pooling_count, 1);
    for (const struct dense_config *dense = task->dense; dense < task->dense + task->dense_count; dense++) {
        if (dense->inputs != task->outputs)
            return FAIL(error, "%s takes %d inputs, but what comes before it gives %d", dense->folder,
                        dense->inputs, task->outputs);
        task->outputs = dense->outputs;
    }
    return settings->dimensions <= task->outputs ||
           FAIL(error, "the embeddings are to be cut to %d dimensions, but they have only %d",
                settings->dimensions, task->outputs);
}

/* What a task's reader reads from. */
struct sources {
    const char *folder;
    const cJSON *config; /* config.json */
    const struct task_options *options;
};

typedef bool task_reader(struct sources from, struct model_config *model, struct task_settings *settings,
                         struct error *error);

static bool read_generation(struct sources from, struct model_config *model, struct task_settings *settings,
                            struct error *error)
{
    (void)model, (void)settings;
    return !from.options->pooler || FAIL(error, "--pooler-config: this model is served for generation; add "
                                                "--task embed, or leave the flag out");
}

static bool read_embedding(struct sources from, struct model_config *model, struct task_settings *settings,
                           struct error *error)
{
    model->task.poolings[model->task.pooling_count++] = model->encoder ? POOLING_MEAN : POOLING_LAST;
    return sentence_modules_read(from.folder, model, settings, error) &&
           pooler_flag_apply(from.options->pooler, model, settings, error) &&
           measure_embedding(model, settings, error);
}

static bool read_classifier(struct sources from, struct model_config *model, struct task_settings *settings,
                            struct error *error)
{
    return read_head(from.config, &model->task, settings, error) &&
           sentence_modules_read(from.folder, model, settings, error) &&
           pooler_flag_apply(from.options->pooler, model, settings, error) &&
           (from.options->task != TASK_CHOICE_SCORE || model->task.outputs == 1 ||
            FAIL(error, "this model has %d labels, and scoring pairs takes one; leave --task out",
                 model->task.outputs));
}

static bool read_comparison(struct sources from, struct model_config *model, struct task_settings *settings,
                            struct error *error)
{
    model->task.outputs = 2;
    return sentence_modules_read(from.folder, model, settings, error) &&
           name_compared_tokens(from.config, settings, error) &&
           pooler_flag_apply(from.options->pooler, model, settings, error);
}

bool task_settings_load(struct task_settings *settings, const char *folder,
                        const struct task_options *options, struct model_config *model,
                        struct generation_config *generation, struct error *error)
{
    static task_reader *const readers[] = {
        [TASK_GENERATE] = read_generation,       [TASK_EMBED] = read_embedding,
        [TASK_CLASSIFY] = read_classifier,       [TASK_CLASSIFY_TOKENS] = read_classifier,
        [TASK_COMPARE_TOKENS] = read_comparison,
    };
    *settings = (struct task_settings){.activates = true, .step_token = -1};
    if (!model_config_load_overridden(folder, options->overrides, model, generation, error))
        return false;
    model->expert_parallel = options->expert_parallel;
    cJSON *config = model_config_parse(folder, options->overrides, error);
    bool ok = config && task_detect(folder, config, options, model, settings, error) &&
              readers[model->task.kind]((struct sources){folder, config, options}, model, settings, error);
    cJSON_Delete(config);
    if (ok && !task_traits(&model->task)->abilities[ABILITY_GENERATE])
        generation->refusal = (struct error){""};
    return ok;
}

void task_settings_free(struct task_settings *settings)
{
    cJSON_Delete(settings->template_variables);
    cJSON_Delete(settings->prompts);
    for (int32_t i = 0; i < settings->label_count; i++)
        free(settings->labels[i]);
    free((void *)settings->labels);
    free(settings->compared_names[0]);
    free(settings->compared_names[1]);
}

const char *task_settings_prompt(const struct task_settings *settings, const char *name)
{
    const char *text = json_get_string(settings->prompts, name);
    if (text || strcmp(name, "document") != 0)
        return text || strcmp(name, "query") != 0 ? text : "";
    text = json_get_string(settings->prompts, "passage");
    text = text ? text : json_get_string(settings->prompts, "corpus");
    return text ? text : "";
}

static bool lacks_name(const cJSON *names, const char *wanted)
{
    for (const cJSON *name = names->child; name; name = name->next)
        if (cJSON_IsString(name) && strcmp(name->valuestring, wanted) == 0)
            return false;
    return true;
}

bool task_settings_follow_tokenizer(struct task_settings *settings, const char *tokenizer_folder,
                                    struct model_config *model, int32_t *context, struct error *error)
{
    cJSON *config;
    if (!task_traits(&model->task)->cuts_like_tokenizer)
        return true;
    if (!json_parse_optional_file(tokenizer_folder, "tokenizer_config.json", &config, error))
        return false;
    const char *side = json_get_string(config, "truncation_side");
    const cJSON *inputs = json_get(config, "model_input_names");
    settings->cuts_left = side && strcmp(side, "left") == 0;
    settings->is_encoder = model->encoder;
    settings->gives_token_types =
        model->embedding.token_types > 1 && !(inputs && lacks_name(inputs, "token_type_ids"));

    /* A tokenizer with no limit states a huge one. */
    double limit = settings->max_tokens ? settings->max_tokens
                                        : cJSON_GetNumberValue(json_get(config, "model_max_length"));
    /* A table of learned positions keeps its size. Other contexts may still be fitted to memory. */
    if (*context == 0 && limit >= 2 && limit < model->max_context)
        *(model->embedding.learned_positions ? context : &model->max_context) = (int32_t)limit;
    cJSON_Delete(config);
    return true;
}
