#include "coordinator/api/ability.h"

bool ability_has(const struct served_model *model, enum ability ability)
{
    const struct task_config *task = &model->task;
    bool embeds = task->kind == TASK_EMBED && !task_takes_positions(task);
    bool compares = task->kind == TASK_COMPARE_TOKENS;
    switch (ability) {
    case ABILITY_GENERATE:
        return task->kind == TASK_GENERATE;
    case ABILITY_EMBED:
        return embeds;
    case ABILITY_SCORE:
        return embeds || compares || (task->kind == TASK_CLASSIFY && task->outputs == 1);
    case ABILITY_CLASSIFY:
        return compares || task->kind == TASK_CLASSIFY;
    default:
        return task->kind != TASK_GENERATE;
    }
}

static const char *describe(const struct task_config *task)
{
    switch (task->kind) {
    case TASK_GENERATE:
        return "generates text";
    case TASK_EMBED:
        return task_takes_positions(task) ? "embeds each token" : "makes embeddings";
    case TASK_CLASSIFY:
        return task->outputs == 1 ? "gives a text or a pair one score" : "has a head with several labels";
    case TASK_CLASSIFY_TOKENS:
        return "scores tokens or steps";
    default:
        return "is a yes-or-no reranker";
    }
}

bool ability_require(const struct served_model *model, enum ability ability, struct error *error)
{
    static const struct {
        const char *verb;
        const char *routes;
        const char *task; /* which makes a generative model do it */
    } abilities[] = {
        [ABILITY_GENERATE] = {"generate", "/v1/chat/completions, /v1/completions", NULL},
        [ABILITY_EMBED] = {"embed a text", "/v1/embeddings", "embed"},
        [ABILITY_SCORE] = {"score pairs", "/score, /rerank", "generative_reranker"},
        [ABILITY_CLASSIFY] = {"classify a text", "/classify", NULL},
        [ABILITY_POOL] = {"pool", "/pooling", "embed"},
    };
    if (ability_has(model, ability))
        return true;
    struct buffer routes = {0};
    for (enum ability other = ABILITY_GENERATE; other <= ABILITY_POOL; other++)
        if (ability_has(model, other))
            buffer_printf(&routes, "%s%s", routes.length ? ", " : "", abilities[other].routes);
    if (model->task.kind == TASK_GENERATE && abilities[ability].task)
        buffer_printf(&routes, ", or start a server with --task %s", abilities[ability].task);
    error_format(error, "this model cannot %s; it %s, so use %s", abilities[ability].verb,
                 describe(&model->task), routes.data);
    buffer_free(&routes);
    return false;
}

const char *ability_pipeline_tag(const struct served_model *model)
{
    switch (model->task.kind) {
    case TASK_GENERATE:
        return "text-generation";
    case TASK_EMBED:
        return "feature-extraction";
    case TASK_CLASSIFY_TOKENS:
        return "token-classification";
    default:
        return model->settings->reranks ? "text-ranking" : "text-classification";
    }
}
