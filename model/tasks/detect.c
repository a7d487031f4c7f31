#include "model/tasks/detect.h"

#include <string.h>

#include "base/memory.h"
#include "model/tasks/sentence_modules.h"

bool task_architecture_is(const cJSON *config, const char *suffix)
{
    const cJSON *list = json_get(config, "architectures");
    const char *name = cJSON_IsArray(list) ? cJSON_GetStringValue(list->child) : NULL;
    return name && strlen(name) >= strlen(suffix) &&
           strcmp(name + strlen(name) - strlen(suffix), suffix) == 0;
}

static enum task_kind kind_of_architecture(const cJSON *config, bool encoder)
{
    if (json_get(config, "classifier_from_token"))
        return TASK_COMPARE_TOKENS;
    if (task_architecture_is(config, "ForSequenceClassification") ||
        task_architecture_is(config, "ForRewardModel"))
        return TASK_CLASSIFY;
    if (task_architecture_is(config, "ForTokenClassification") ||
        task_architecture_is(config, "ForProcessRewardModel"))
        return TASK_CLASSIFY_TOKENS;
    bool headless = task_architecture_is(config, "Model") && !task_architecture_is(config, "LMHeadModel");
    return encoder || headless ? TASK_EMBED : TASK_GENERATE;
}

/* Other programs use the name args.json too, so a file that cannot be read is ignored. */
static void read_swift_arguments(const char *folder, enum task_choice *choice)
{
    static const struct {
        const char *name;
        enum task_choice choice;
    } tasks[] = {{"embedding", TASK_CHOICE_EMBED},
                 {"seq_cls", TASK_CHOICE_CLASSIFY},
                 {"prm", TASK_CHOICE_REWARD},
                 {"reranker", TASK_CHOICE_SCORE},
                 {"generative_reranker", TASK_CHOICE_YES_NO}};
    struct error ignored;
    cJSON *arguments = json_parse_file(folder, "args.json", &ignored);
    const char *name = json_get_string(arguments, "task_type");
    for (size_t i = 0; name && i < COUNT_OF(tasks); i++)
        if (strcmp(name, tasks[i].name) == 0)
            *choice = tasks[i].choice;
    cJSON_Delete(arguments);
}

/* An adapter may be for another task than its base, and then has saved a classifier. */
static void read_adapter(const struct adapter_task *adapter, enum task_choice *choice)
{
    const char *type = adapter->type;
    if (strcmp(type, "SEQ_CLS") == 0 && *choice != TASK_CHOICE_SCORE)
        *choice = TASK_CHOICE_CLASSIFY;
    else if (strcmp(type, "TOKEN_CLS") == 0)
        *choice = TASK_CHOICE_TOKENS;
    else if (strcmp(type, "FEATURE_EXTRACTION") == 0 && !*choice)
        *choice = TASK_CHOICE_EMBED;
    read_swift_arguments(adapter->folder, choice);
}

static bool read_flags(const struct task_options *options, enum task_choice *choice, struct error *error)
{
    static const enum task_choice conversions[] = {[CONVERT_AUTO] = TASK_CHOICE_AUTO,
                                                   [CONVERT_NONE] = TASK_CHOICE_AUTO,
                                                   [CONVERT_EMBED] = TASK_CHOICE_EMBED,
                                                   [CONVERT_CLASSIFY] = TASK_CHOICE_CLASSIFY,
                                                   [CONVERT_REWARD] = TASK_CHOICE_REWARD};
    enum task_choice converted = conversions[options->convert];
    *choice = options->task ? (enum task_choice)options->task : converted;
    if (converted && converted != *choice)
        return FAIL(error, "--task and --convert differ; give only one of them");
    if (options->runner == RUNNER_GENERATE && !*choice)
        *choice = TASK_CHOICE_GENERATE;
    return !options->runner || (options->runner == RUNNER_GENERATE) == (*choice == TASK_CHOICE_GENERATE) ||
           FAIL(error, "--runner does not go with that task; leave --runner out");
}

/* `score` and `reward` take whichever head the checkpoint has. */
static enum task_kind kind_of_choice(enum task_choice choice, enum task_kind own)
{
    switch (choice) {
    case TASK_CHOICE_GENERATE:
        return TASK_GENERATE;
    case TASK_CHOICE_EMBED:
        return TASK_EMBED;
    case TASK_CHOICE_CLASSIFY:
        return own == TASK_CLASSIFY_TOKENS || own == TASK_COMPARE_TOKENS ? own : TASK_CLASSIFY;
    case TASK_CHOICE_REWARD:
        return own == TASK_CLASSIFY_TOKENS ? own : TASK_CLASSIFY;
    case TASK_CHOICE_SCORE:
        return own == TASK_GENERATE ? TASK_COMPARE_TOKENS : own;
    case TASK_CHOICE_YES_NO:
        return TASK_COMPARE_TOKENS;
    case TASK_CHOICE_TOKENS:
        return TASK_CLASSIFY_TOKENS;
    default:
        return own;
    }
}

bool task_detect(const char *folder, const cJSON *config, const struct task_options *options,
                 struct model_config *model, struct task_settings *settings, struct error *error)
{
    enum task_choice choice;
    enum task_choice saved = TASK_CHOICE_AUTO;
    if (!read_flags(options, &choice, error) ||
        (choice != TASK_CHOICE_GENERATE && !sentence_modules_detect(folder, &saved, error)))
        return false;
    if (!saved)
        read_swift_arguments(folder, &saved);
    if (options->adapter.folder)
        read_adapter(&options->adapter, &saved);
    settings->adapter_labels = options->adapter.labels;
    enum task_kind own = kind_of_architecture(config, model->encoder);
    enum task_kind kind =
        kind_of_choice(saved, settings->adapter_labels && own != TASK_CLASSIFY_TOKENS ? TASK_CLASSIFY : own);
    kind = kind_of_choice(choice, kind);
    if (kind == TASK_GENERATE && options->runner == RUNNER_POOLING)
        kind = TASK_EMBED;
    model->task.kind = kind;
    enum task_head head = task_traits(&model->task)->head;
    model->task.head_from_adapters = head == TASK_HEAD_CLASSIFIER && kind != own;

    choice = choice ? choice : saved;
    settings->reranks = choice == TASK_CHOICE_SCORE || kind == TASK_COMPARE_TOKENS;
    settings->scores_steps = kind == TASK_CLASSIFY_TOKENS && choice != TASK_CHOICE_TOKENS &&
                             (choice == TASK_CHOICE_REWARD || task_architecture_is(config, "RewardModel"));
    if (model->encoder && head == TASK_HEAD_VOCABULARY)
        return FAIL(error, "this model is an encoder, so it predicts no next token; leave --task out");
    return choice != TASK_CHOICE_SCORE || kind != TASK_CLASSIFY_TOKENS ||
           FAIL(error, "this model has a head on every token, so it cannot score pairs; leave --task out");
}
