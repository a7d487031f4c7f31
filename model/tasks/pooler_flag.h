/* vLLM's --pooler-config, which overrules what the folder says. */
#pragma once

#include "model/tasks/settings.h"

/* `text` is the JSON that the flag gives; NULL changes nothing. Only for a forward-only task. */
bool pooler_flag_apply(const char *text, struct model_config *model, struct task_settings *settings,
                       struct error *error);
