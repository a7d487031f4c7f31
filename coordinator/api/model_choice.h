/* Resolves the names in a request to the base model or an adapter. These functions may read folders, so they
 * run on worker threads. */
#pragma once

#include "coordinator/api/api.h"

/* Whether `name` is a name of the served model or of its base. */
bool model_choice_is_reserved(const struct served_model *model, const char *name);

/* These leave `*choice` unchanged on a failure, and if the request names no model. */
bool model_choice_by_name(const struct served_model *model, const char *name, struct model_choice *choice,
                          struct api_error *error);
/* `path` is NAME or NAME/versions/1. NULL chooses the served model. */
bool model_choice_by_path(const struct served_model *model, const char *path, struct model_choice *choice,
                          struct api_error *error);
/* Reads `model`, and ms-swift's `adapter_request`. */
bool model_choice_by_body(const struct served_model *model, const cJSON *body, struct model_choice *choice,
                          struct api_error *error);
/* For a field that can only name an adapter. */
bool model_choice_by_field(const struct served_model *model, const cJSON *object, const char *field,
                           struct model_choice *choice, struct api_error *error);

/* Whether the body names an adapter by what may be a hub id. */
bool model_choice_may_download(const cJSON *body);
/* Whether clients may name adapters by path. If not, the error says that `what` needs
 * --allow-runtime-lora. */
bool model_choice_allows_paths(const struct served_model *model, const char *what, struct api_error *error);
void model_choice_explain(const struct adapter_failure *failure, struct api_error *error);
