/* From the names in a request to the base model or an adapter. These read folders, so they run on workers. */
#pragma once

#include "coordinator/api/api.h"

/* Whether `name` is one of MODEL's own, or its base's. */
bool model_choice_is_reserved(const struct served_model *model, const char *name);

/* Each of these leaves `*choice` as it was on a failure, and where the request names nothing. */
bool model_choice_by_name(const struct served_model *model, const char *name, struct model_choice *choice,
                          struct api_error *error);
/* A path's NAME or NAME/versions/1. NULL chooses MODEL. */
bool model_choice_by_path(const struct served_model *model, const char *path, struct model_choice *choice,
                          struct api_error *error);
/* `model`, and ms-swift's `adapter_request`. */
bool model_choice_by_body(const struct served_model *model, const cJSON *body, struct model_choice *choice,
                          struct api_error *error);
/* For a field that can only name an adapter. */
bool model_choice_by_field(const struct served_model *model, const cJSON *object, const char *field,
                           struct model_choice *choice, struct api_error *error);

/* Whether the body names an adapter by what may be a hub id. */
bool model_choice_may_download(const cJSON *body);
/* Whether clients may name paths; if not, says that `what` needs the flag. */
bool model_choice_allows_paths(const struct served_model *model, const char *what, struct api_error *error);
void model_choice_explain(const struct adapter_failure *failure, struct api_error *error);
