#include "hub/base.h"

#include <stdlib.h>

#include "base/file.h"
#include "checkpoint/adapter_config.h"

static void name_base(struct hub_base *base, const char *model, const char *revision)
{
    base->model = memory_duplicate_string(model);
    base->revision = revision ? memory_duplicate_string(revision) : NULL;
}

/* PEFT resolves a relative base path from the working directory. The adapter's folder is tried second. */
static bool read_base(struct hub_base *base, struct error *error)
{
    struct adapter_config config;
    if (!adapter_config_load(base->adapter_folder, &config, NULL, error))
        return false;
    bool ok =
        (config.base_model && *config.base_model) || FAIL(error, "its base_model_name_or_path is empty");
    if (ok) {
        char *nearby = file_join(base->adapter_folder, config.base_model);
        bool is_nearby = !file_is_folder(config.base_model) && file_exists(nearby, "config.json");
        name_base(base, is_nearby ? nearby : config.base_model, config.base_revision);
        free(nearby);
    }
    adapter_config_free(&config);
    return ok;
}

static char *follow(const char *adapter, unsigned files, struct hub_base *base, struct error *error)
{
    if (!read_base(base, error)) {
        error_prefix(error, "the adapter %s", adapter);
        return NULL;
    }
    char *folder = hub_resolve(base->model, base->revision, files, error);
    if (!folder) {
        error_prefix(error, "the base_model_name_or_path of the adapter %s", adapter);
        error_format(error, "%s; for a base that lies elsewhere, serve that with --lora-modules NAME=%s",
                     error->message, adapter);
    }
    return folder;
}

char *hub_resolve_base(const char *model, const char *revision, unsigned files, struct hub_base *base,
                       struct error *error)
{
    struct hub_base found = {0};
    char *folder = hub_resolve(model, revision, files | HUB_OR_ADAPTER, error);
    if (folder && hub_holds_adapter(folder)) {
        found.adapter_folder = folder;
        folder = follow(model, files, &found, error);
    } else {
        name_base(&found, model, revision);
    }
    if (base)
        *base = found;
    else
        hub_base_free(&found);
    return folder;
}

void hub_base_free(struct hub_base *base)
{
    free(base->model);
    free(base->revision);
    free(base->adapter_folder);
}
