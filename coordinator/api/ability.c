#include "coordinator/api/ability.h"

bool ability_has(const struct served_model *model, enum ability ability)
{
    return task_traits(&model->task)->abilities[ability];
}

bool ability_require(const struct served_model *model, enum ability ability, struct error *error)
{
    static const struct {
        const char *verb;
        const char *routes;
        const char *task; /* the value of --task that gives a generative model this ability */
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
    for (enum ability other = ABILITY_GENERATE; other < ABILITY_COUNT; other++)
        if (ability_has(model, other))
            buffer_printf(&routes, "%s%s", routes.length ? ", " : "", abilities[other].routes);
    if (ability_has(model, ABILITY_GENERATE) && abilities[ability].task)
        buffer_printf(&routes, ", or start a server with --task %s", abilities[ability].task);
    error_format(error, "this model cannot %s; it %s, so use %s", abilities[ability].verb,
                 task_traits(&model->task)->summary, routes.data);
    buffer_free(&routes);
    return false;
}

const char *ability_pipeline_tag(const struct served_model *model)
{
    const struct task_traits *traits = task_traits(&model->task);
    bool ranks = model->settings->reranks && traits->abilities[ABILITY_CLASSIFY];
    return ranks ? "text-ranking" : traits->pipeline_tag;
}
