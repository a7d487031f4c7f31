#include "model/tasks/pooler_flag.h"

#include <string.h>

static bool is_one_of(const char *key, const char *first, const char *second, const char *third)
{
    return strcmp(key, first) == 0 || strcmp(key, second) == 0 || strcmp(key, third) == 0;
}

static bool pool_by(struct task_config *task, enum pooling pooling)
{
    task->pooling_count = 1;
    task->poolings[0] = pooling;
    return true;
}

/* A head reads the position that it was trained on, so only that pooling type is accepted. */
static bool read_type(const char *type, struct model_config *model, struct task_settings *settings,
                      struct error *error)
{
    struct task_config *task = &model->task;
    bool all = strcasecmp(type, "ALL") == 0;
    if (task->kind == TASK_CLASSIFY_TOKENS) {
        settings->scores_steps = strcasecmp(type, "STEP") == 0;
        return all || settings->scores_steps ||
               FAIL(error, "the pooling type is %.40s; a head on every token takes ALL or STEP", type);
    }
    if (task->kind != TASK_EMBED) {
        const char *own = model->encoder ? "CLS" : "LAST";
        return strcasecmp(type, own) == 0 ||
               FAIL(error, "the pooling type is %.40s; this model's head takes only %s", type, own);
    }
    if (all) {
        task->pooling_count = task->dense_count = 0;
        return true;
    }
    return strcasecmp(type, "CLS") == 0    ? pool_by(task, POOLING_FIRST)
           : strcasecmp(type, "MEAN") == 0 ? pool_by(task, POOLING_MEAN)
           : strcasecmp(type, "LAST") == 0
               ? pool_by(task, POOLING_LAST)
               : FAIL(error, "the pooling type is %.40s; embeddings take CLS, MEAN, LAST or ALL", type);
}

static bool read_member(const cJSON *root, const char *key, struct model_config *model,
                        struct task_settings *settings, struct error *error)
{
    enum task_kind kind = model->task.kind;
    const char *type = "";
    bool ignored;
    if (is_one_of(key, "pooling_type", "seq_pooling_type", "tok_pooling_type"))
        return json_read_string(root, key, &type, error) && read_type(type, model, settings, error);
    /* As in vLLM, each of the older keys applies to one kind of output. */
    if (strcmp(key, "normalize") == 0)
        return json_read_bool(root, key, kind == TASK_EMBED ? &settings->activates : &ignored, error);
    if (is_one_of(key, "use_activation", "activation", "softmax")) {
        settings->activation_given = kind != TASK_EMBED || strcmp(key, "use_activation") == 0;
        return json_read_bool(root, key, settings->activation_given ? &settings->activates : &ignored, error);
    }
    if (strcmp(key, "dimensions") == 0 && kind == TASK_EMBED)
        return json_read_int32(root, key, 1, INT32_MAX, &settings->dimensions, error);
    if (strcmp(key, "step_tag_id") == 0 && kind == TASK_CLASSIFY_TOKENS) {
        settings->scores_steps = true;
        return json_read_int32(root, key, 0, model->vocabulary_size - 1, &settings->step_token, error);
    }
    return FAIL(error,
                "%.60s is not supported here; supported: pooling_type, use_activation, normalize and "
                "dimensions for embeddings, step_tag_id for a head on every token",
                key);
}

bool pooler_flag_apply(const char *text, struct model_config *model, struct task_settings *settings,
                       struct error *error)
{
    if (!text)
        return true;
    cJSON *root = json_parse(text, strlen(text), error);
    bool ok = root && (cJSON_IsObject(root) ||
                       FAIL(error, "it must be a JSON object, such as {\"pooling_type\": \"MEAN\"}"));
    for (const cJSON *member = ok ? root->child : NULL; ok && member; member = member->next)
        ok = !json_get(root, member->string) || read_member(root, member->string, model, settings, error);
    if (!ok)
        error_prefix(error, "--pooler-config");
    cJSON_Delete(root);
    return ok;
}
