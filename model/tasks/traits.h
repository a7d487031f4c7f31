/* What each task needs from a model, and what a server can do with it. This table is the one place that tells
 * generation from the forward-only tasks; other code asks it for the property that it depends on. */
#pragma once

#include "model/task_config.h"

/* What the shards return for a sequence. */
enum task_result {
    TASK_RESULT_TOKENS,  /* sampled, step after step */
    TASK_RESULT_VECTORS, /* once, after the prompt */
};

/* The weights that follow the last layer. */
enum task_head {
    TASK_HEAD_NONE,       /* none, apart from any Dense modules of sentence-transformers */
    TASK_HEAD_VOCABULARY, /* the output head, which predicts the next token. An encoder has none */
    TASK_HEAD_CLASSIFIER,
};

/* What a request can ask for. Each route needs one. */
enum ability {
    ABILITY_GENERATE,
    ABILITY_EMBED,
    ABILITY_SCORE,
    ABILITY_CLASSIFY,
    ABILITY_POOL, /* the task's vectors, whatever they mean */
    ABILITY_COUNT,
};

struct task_traits {
    /* These follow from `task_config.kind` alone, so they hold before the rest of the config is read. */
    enum task_result result;
    enum task_head head;
    bool takes_supplied_rows; /* a prompt may hold images, or the rows of a prompt adapter */
    bool cuts_like_tokenizer; /* tokenizer_config.json says how long an input may be, and how it is cut */

    bool abilities[ABILITY_COUNT];
    const char *summary;      /* completes "this model ..." in a message */
    const char *pipeline_tag; /* Hugging Face's name for the task, unless a classifier reranks */
};

const struct task_traits *task_traits(const struct task_config *task);
