/* What sentence-transformers keeps beside a checkpoint: modules.json, and the files of each module. */
#pragma once

#include "model/tasks/settings.h"

/* The task that the modules imply: embeddings, a yes-or-no reranker, or TASK_CHOICE_AUTO if they imply
 * none. */
bool sentence_modules_detect(const char *folder, enum task_choice *choice, struct error *error);

/* Reads the modules that matter for `model->task.kind`. Without modules.json it changes nothing. */
bool sentence_modules_read(const char *folder, struct model_config *model, struct task_settings *settings,
                           struct error *error);

/* `name` is the path of a torch class, or NULL. */
bool sentence_modules_read_activation(const char *name, struct task_settings *settings, struct error *error);
