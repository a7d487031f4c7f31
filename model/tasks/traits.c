#include "model/tasks/traits.h"

#define FORWARD_ONLY .result = TASK_RESULT_VECTORS, .cuts_like_tokenizer = true

static const struct task_traits generation = {
    .result = TASK_RESULT_TOKENS,
    .head = TASK_HEAD_VOCABULARY,
    .takes_supplied_rows = true,
    .abilities = {[ABILITY_GENERATE] = true},
    .summary = "generates text",
    .pipeline_tag = "text-generation",
};

static const struct task_traits text_embedding = {
    FORWARD_ONLY,
    .head = TASK_HEAD_NONE,
    .abilities = {[ABILITY_EMBED] = true, [ABILITY_SCORE] = true, [ABILITY_POOL] = true},
    .summary = "makes embeddings",
    .pipeline_tag = "feature-extraction",
};

static const struct task_traits token_embedding = {
    FORWARD_ONLY,
    .head = TASK_HEAD_NONE,
    .abilities = {[ABILITY_POOL] = true},
    .summary = "embeds each token",
    .pipeline_tag = "feature-extraction",
};

static const struct task_traits one_label = {
    FORWARD_ONLY,
    .head = TASK_HEAD_CLASSIFIER,
    .abilities = {[ABILITY_SCORE] = true, [ABILITY_CLASSIFY] = true, [ABILITY_POOL] = true},
    .summary = "gives a text or a pair one score",
    .pipeline_tag = "text-classification",
};

static const struct task_traits several_labels = {
    FORWARD_ONLY,
    .head = TASK_HEAD_CLASSIFIER,
    .abilities = {[ABILITY_CLASSIFY] = true, [ABILITY_POOL] = true},
    .summary = "has a head with several labels",
    .pipeline_tag = "text-classification",
};

static const struct task_traits token_labels = {
    FORWARD_ONLY,
    .head = TASK_HEAD_CLASSIFIER,
    .abilities = {[ABILITY_POOL] = true},
    .summary = "scores tokens or steps",
    .pipeline_tag = "token-classification",
};

static const struct task_traits token_comparison = {
    FORWARD_ONLY,
    .head = TASK_HEAD_VOCABULARY,
    .abilities = {[ABILITY_SCORE] = true, [ABILITY_CLASSIFY] = true, [ABILITY_POOL] = true},
    .summary = "is a yes-or-no reranker",
    .pipeline_tag = "text-classification",
};

const struct task_traits *task_traits(const struct task_config *task)
{
    switch (task->kind) {
    case TASK_GENERATE:
        break;
    case TASK_EMBED:
        return task_takes_positions(task) ? &token_embedding : &text_embedding;
    case TASK_CLASSIFY:
        return task->outputs == 1 ? &one_label : &several_labels;
    case TASK_CLASSIFY_TOKENS:
        return &token_labels;
    case TASK_COMPARE_TOKENS:
        return &token_comparison;
    }
    return &generation;
}
