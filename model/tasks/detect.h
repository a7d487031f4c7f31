/* Detects which task a model is served for. The command line counts first, then the files of
 * sentence-transformers and ms-swift, then the architecture's name. */
#pragma once

#include "model/tasks/settings.h"

/* `config` is config.json. Sets `model->task.kind`, and whether the model reranks or scores steps. */
bool task_detect(const char *folder, const cJSON *config, const struct task_options *options,
                 struct model_config *model, struct task_settings *settings, struct error *error);

/* Whether the architecture's name ends in `suffix`. */
bool task_architecture_is(const cJSON *config, const char *suffix);
