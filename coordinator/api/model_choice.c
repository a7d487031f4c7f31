#include "coordinator/api/model_choice.h"

#include <stdlib.h>

#include "base/file.h"

static const char *own_name(const struct served_model *model, const char *name)
{
    for (int32_t i = 0; i < model->name_count; i++)
        if (strcmp(name, model->names[i]) == 0)
            return model->names[i];
    return NULL;
}

bool model_choice_is_reserved(const struct served_model *model, const char *name)
{
    return own_name(model, name) || (model->base_name && strcmp(name, model->base_name) == 0);
}

/* Takes over the reference to `adapter`. */
static bool choose(struct model_choice *choice, const char *name, struct adapter *adapter)
{
    adapter_release(choice->adapter);
    *choice = (struct model_choice){name, adapter};
    return true;
}

void model_choice_explain(const struct adapter_failure *failure, struct api_error *error)
{
    error->status = failure->is_missing ? HTTP_NOTFOUND : HTTP_BADREQUEST;
    error->error = failure->error;
}

bool model_choice_by_name(const struct served_model *model, const char *name, struct model_choice *choice,
                          struct api_error *error)
{
    const char *own = own_name(model, name);
    if (!own && model_choice_is_reserved(model, name) && !adapter_registry_serves_base(model->adapters)) {
        error->status = HTTP_NOTFOUND;
        return FAIL(&error->error, "`%.200s` is not served, because its adapter `%s` has another vocabulary",
                    name, model->names[0]);
    }
    if (own ? !model->base_name : model_choice_is_reserved(model, name))
        return choose(choice, own ? own : model->base_name, NULL);
    struct adapter_failure failure = {.is_missing = true};
    struct adapter *adapter =
        model->adapters ? adapter_registry_find(model->adapters, own ? model->names[0] : name, &failure)
                        : NULL;
    if (adapter)
        return choose(choice, own ? own : adapter->name, adapter);
    if (failure.is_missing)
        error_format(&failure.error, "the model `%.200s` does not exist; this server has `%s`%s", name,
                     model->names[0], model->adapters ? ", and /v1/models lists its adapters" : "");
    model_choice_explain(&failure, error);
    return false;
}

bool model_choice_by_path(const struct served_model *model, const char *path, struct model_choice *choice,
                          struct api_error *error)
{
    static const char version[] = "/versions/1";
    char *name = memory_duplicate_string(path ? path : model->names[0]);
    char *tail = name + strlen(name) - MIN(strlen(name), strlen(version));
    if (strcmp(tail, version) == 0 && !model_choice_is_reserved(model, name))
        *tail = '\0';
    bool ok = model_choice_by_name(model, name, choice, error);
    free(name);
    return ok;
}

bool model_choice_by_field(const struct served_model *model, const cJSON *object, const char *field,
                           struct model_choice *choice, struct api_error *error)
{
    const char *name = "";
    if (!json_read_string(object, field, &name, &error->error))
        return false;
    if (!*name || model_choice_by_name(model, name, choice, error))
        return true;
    error_prefix(&error->error, "%s", field);
    return false;
}

bool model_choice_may_download(const cJSON *body)
{
    const char *path = json_get_string(body, "lora_path");
    path = path ? path : json_get_string(json_get(body, "adapter_request"), "path");
    return path && !file_is_folder(path);
}

bool model_choice_allows_paths(const struct served_model *model, const char *what, struct api_error *error)
{
    return model->options.runtime_adapters ||
           FAIL(&error->error, "%s is turned off; start the server with --allow-runtime-lora", what);
}

static bool by_adapter_request(const struct served_model *model, const cJSON *request,
                               struct model_choice *choice, struct api_error *error)
{
    const char *name = json_get_string(request, "name");
    const char *path = json_get_string(request, "path");
    if (!model_choice_allows_paths(model, "adapter_request", error))
        return false;
    if (!name || !path)
        return FAIL(&error->error, "adapter_request must be an object with strings in name and path");
    if (model_choice_is_reserved(model, name))
        return FAIL(&error->error, "adapter_request: `%s` is the model's own name; give the adapter another",
                    name);
    struct adapter_failure failure;
    struct adapter *adapter = adapter_registry_find_at(model->adapters, name, path, &failure);
    if (!adapter)
        model_choice_explain(&failure, error);
    return adapter && choose(choice, adapter->name, adapter);
}

bool model_choice_by_body(const struct served_model *model, const cJSON *body, struct model_choice *choice,
                          struct api_error *error)
{
    const char *name = "";
    if (!json_read_string(body, "model", &name, &error->error))
        return false;
    const cJSON *request = json_get(body, "adapter_request");
    const char *requested = json_get_string(request, "name");
    /* Hugging Face's clients send these two names to a server that has one model. */
    bool is_any = !*name || strcmp(name, "dummy") == 0 || strcmp(name, "tgi") == 0;
    if (!is_any && !(requested && strcmp(name, requested) == 0) &&
        !model_choice_by_name(model, name, choice, error))
        return false;
    return !request || (cJSON_IsObject(request) && !request->child) ||
           by_adapter_request(model, request, choice, error);
}
