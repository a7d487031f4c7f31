#include "coordinator/task_text.h"

#include <string.h>

#include "base/log.h"

/* Qwen's process reward models end each step with this. */
#define STEP_MARK "<extra_0>"

/* The prompt that Qwen3-Reranker was trained on; the chat template in its folder is just Qwen3's. */
static const char qwen_reranker_template[] =
    "{% set system = messages | selectattr('role', 'eq', 'system') | list %}"
    "{% set pair = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% if pair | length != 2 %}"
    "{{ raise_exception('a reranker takes two messages: the query and the document') }}{% endif %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    "Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n"
    "<Instruct>: {{ system[0].content if system else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ pair[0].content }}\n<Document>: {{ pair[1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}";

static bool find_token(const struct tokenizer *tokenizer, const struct model_config *model, const char *name,
                       const char *advice, int32_t *token, struct error *error)
{
    *token = tokenizer ? tokenizer_find(tokenizer, name) : -1;
    return (*token >= 0 && *token < model->vocabulary_size) ||
           FAIL(error, "the vocabulary has no token \"%.60s\"; %s", name, advice);
}

bool task_text_use_tokenizer(struct task_settings *settings, struct model_config *model,
                             struct tokenizer *tokenizer, struct error *error)
{
    if (tokenizer && settings->lower_case)
        tokenizer_lower_case(tokenizer);
    int32_t *compared = model->task.compared_tokens;
    for (int32_t i = 0; i < settings->compared_count && settings->compared_names[i]; i++)
        if (!find_token(
                tokenizer, model, settings->compared_names[i],
                "name the reranker's answers with --hf-overrides '{\"classifier_from_token\": [NO, YES]}'",
                &compared[i], error))
            return false;
    return !settings->scores_steps || settings->step_token >= 0 ||
           find_token(
               tokenizer, model, STEP_MARK,
               "name the token that ends a step with --pooler-config '{\"step_tag_id\": ID}', or score "
               "every token with --task token_classify",
               &settings->step_token, error);
}

static bool knows_pairs(const struct chat_template *template)
{
    const char *source = template ? chat_template_source(template) : "";
    return (strstr(source, "\"query\"") || strstr(source, "'query'")) &&
           (strstr(source, "\"document\"") || strstr(source, "'document'"));
}

bool task_text_choose_template(struct task_settings *settings, const struct model_config *model,
                               const struct tokenizer *tokenizer, const char *folder, bool chosen,
                               struct chat_template **template, struct error *error)
{
    settings->pairs_use_template |= chosen || knows_pairs(*template);
    if (model->task.kind != TASK_COMPARE_TOKENS || settings->pairs_use_template || settings->has_logit_score)
        return true;
    if (tokenizer_find(tokenizer, "<|im_start|>") < 0) {
        log_warning("nothing says how this reranker reads a pair, so the two texts are only joined; give a "
                    "--chat-template that prints the messages with the roles query and document");
        return true;
    }
    settings->pairs_use_template = true;
    chat_template_free(*template);
    *template = NULL;
    return chat_template_load(folder, qwen_reranker_template, template, error);
}
