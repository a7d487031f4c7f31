/* Decides what a model is served for, from its folder and the command line. The shards' part goes into the
 * model's `struct task_config`; the coordinator's part is here. */
#pragma once

#include "base/json.h"
#include "model/model_config.h"
#include "model/tasks/traits.h"

/* The values of --task. ms-swift's args.json names some of these too. */
enum task_choice {
    TASK_CHOICE_AUTO,
    TASK_CHOICE_GENERATE,
    TASK_CHOICE_EMBED,
    TASK_CHOICE_CLASSIFY,
    TASK_CHOICE_REWARD,
    TASK_CHOICE_SCORE,
    TASK_CHOICE_YES_NO,
    TASK_CHOICE_TOKENS,
};

/* The values of --convert. */
enum task_conversion {
    CONVERT_AUTO,
    CONVERT_NONE,
    CONVERT_EMBED,
    CONVERT_CLASSIFY,
    CONVERT_REWARD,
};

enum task_runner {
    RUNNER_AUTO,
    RUNNER_GENERATE,
    RUNNER_POOLING,
};

struct task_options {
    int32_t task;          /* enum task_choice */
    int32_t convert;       /* enum task_conversion */
    int32_t runner;        /* enum task_runner */
    const char *pooler;    /* --pooler-config, or NULL */
    const char *overrides; /* --hf-overrides, or NULL */
    bool expert_parallel;  /* see `model_config` */
    struct adapter_task adapter;
};

enum problem {
    PROBLEM_UNSTATED, /* a score with one label; with more, like PROBLEM_SINGLE_LABEL */
    PROBLEM_SINGLE_LABEL,
    PROBLEM_MULTI_LABEL,
    PROBLEM_REGRESSION,
};

/* An all-zeros struct can be freed. */
struct task_settings {
    int32_t max_tokens; /* sentence-transformers' max_seq_length, or 0 */
    bool lower_case;
    bool cuts_left;
    bool gives_token_types;
    bool is_encoder;
    bool texts_use_template;   /* each text goes through the chat template, as one message */
    bool pairs_use_template;   /* a pair goes through it, as messages with the roles query and document */
    cJSON *template_variables; /* may be NULL */
    cJSON *prompts;            /* from names to texts; may be NULL */
    const char *default_prompt;

    /* The default for whether outputs are normalized, or go through the softmax or sigmoid. */
    bool activates;
    bool activation_given; /* --pooler-config has set `activates` */

    int32_t dimensions; /* the default width of an embedding; 0 for all of it */
    bool skips_prompt;  /* the instruction's tokens are left out of the pooling */

    enum problem problem;
    char **labels; /* [outputs] */
    int32_t label_count;
    int32_t adapter_labels; /* of the classifier that `task_options.adapter` saved, or 0 */
    bool reranks;           /* the model's one label is a pair's relevance, and not a reward */

    bool scores_steps;
    int32_t step_token; /* ends a step; -1 until the tokenizer has given it */

    /* A generative reranker's score is the first token's logit, minus the second's if there are two. The
     * names are NULL if the folder gives ids. */
    int32_t compared_count;
    char *compared_names[2];
    /* sentence-transformers saved the reranker, and so has specified how it reads a pair. */
    bool has_logit_score;
};

/* Loads the model's configs too. The caller frees the settings whether or not this succeeds. */
bool task_settings_load(struct task_settings *settings, const char *folder,
                        const struct task_options *options, struct model_config *model,
                        struct generation_config *generation, struct error *error);
void task_settings_free(struct task_settings *settings);

/* The text of a named prompt, or NULL. Every model has `query` and `document`, if only as empty texts. */
const char *task_settings_prompt(const struct task_settings *settings, const char *name);

/* Reads tokenizer_config.json, and lowers the context to the length at which the model's own library
 * truncates an input. `*context` is --max-model-len, which overrides that, or 0. */
bool task_settings_follow_tokenizer(struct task_settings *settings, const char *tokenizer_folder,
                                    struct model_config *model, int32_t *context, struct error *error);
