/* `--config FILE`: flags as a YAML mapping, in the form that vLLM reads. */
#pragma once

#include "launcher/option_parser.h"

/* Sets each flag that the file has. An error begins with the file and the line. */
bool config_file_apply(struct option_table table, const char *path, void *target, struct error *error);
