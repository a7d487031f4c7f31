/* Says in which format a checkpoint has a module, from its config alone. */
#pragma once

#include "model/module_rules.h"

/* `names` are the spellings that one module may have, without ".weight". If no rule matches any of them, the
 * format is `otherwise`. */
enum weight_format module_format(const struct module_rules *rules, const char *const *names, int count,
                                 enum weight_format otherwise);
