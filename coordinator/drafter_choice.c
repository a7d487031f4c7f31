#include "coordinator/drafter_choice.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "hub/hub.h"
#include "model/drafter_config.h"

#define FLAG "--speculative-config"

/* Returns the folder that has the drafter's config.json, for the caller to free. */
static char *find_folder(const struct speculative_config *config, const char *served_folder,
                         struct link_drafter *drafter, struct error *error)
{
    if (!config->subfolder)
        return config->model ? hub_resolve(config->model, config->revision, HUB_CONFIG, error)
                             : memory_duplicate_string(served_folder);
    char *folder = file_join(served_folder, config->subfolder);
    if (strlen(config->subfolder) < sizeof drafter->subfolder && file_exists(folder, "config.json")) {
        snprintf(drafter->subfolder, sizeof drafter->subfolder, "%s", config->subfolder);
        return folder;
    }
    error_format(
        error,
        "%s has no config.json; a subfolder is not downloaded, so fetch it and give its path as the model",
        folder);
    free(folder);
    return NULL;
}

static bool fetch_weights(const struct speculative_config *config, unsigned files,
                          struct link_drafter *drafter, struct error *error)
{
    if (!config->model || config->subfolder)
        return true;
    char *folder = hub_resolve(config->model, config->revision, files, error);
    if (!folder)
        return false;
    snprintf(drafter->folder, sizeof drafter->folder, "%s", folder);
    if (!file_is_folder(config->model))
        snprintf(drafter->repository, sizeof drafter->repository, "%s", config->model);
    free(folder);
    return true;
}

/* A layer of the served model's own checkpoint is quantized as the others are, unless the config says how. */
static bool choose_format(const struct speculative_config *config, bool is_within, struct link_setup *setup,
                          struct error *error)
{
    struct link_drafter *drafter = &setup->drafter;
    if (drafter->model.quantization.method) {
        if (config->quantization != WEIGHT_FLOAT)
            log_info(FLAG ": quantization has no effect: the drafter is quantized already");
        return quantization_config_resolve(&drafter->model.quantization, &drafter->quantization,
                                           setup->options.load_format == LOAD_DUMMY, error);
    }
    drafter->quantization = config->quantization == WEIGHT_FLOAT && is_within ? setup->options.quantization
                                                                              : (int32_t)config->quantization;
    return true;
}

bool drafter_choose(const struct speculative_config *config, const char *served_folder, unsigned files,
                    struct link_setup *setup, struct error *error)
{
    static const enum drafter_kind kinds[] = {[METHOD_OF_MODEL] = DRAFTER_NONE,
                                              [METHOD_DRAFT_MODEL] = DRAFTER_MODEL,
                                              [METHOD_EAGLE3] = DRAFTER_EAGLE3,
                                              [METHOD_MTP] = DRAFTER_MTP};
    static const char *const names[] = {
        [DRAFTER_MODEL] = "a draft model", [DRAFTER_EAGLE3] = "EAGLE-3", [DRAFTER_MTP] = "the MTP layer"};
    if (config->method == METHOD_LOOKUP || config->options.depth == 0)
        return true;
    if (setup->model.task.kind != TASK_GENERATE) {
        log_info(FLAG " has no effect: this task generates no tokens");
        return true;
    }
    struct link_drafter *drafter = &setup->drafter;
    bool is_within = !config->model && !config->subfolder;
    char *folder = find_folder(config, served_folder, drafter, error);
    enum drafter_verdict verdict = folder
                                       ? drafter_config_load(is_within ? NULL : folder, kinds[config->method],
                                                             &setup->model, &drafter->model, error)
                                       : DRAFTER_WRONG;
    drafter->config_hash = folder ? file_hash(folder, "config.json") : 0;
    free(folder);
    if (verdict == DRAFTER_UNSUPPORTED) {
        log_warning(FLAG ": %s, so drafts come from the lookup alone", error->message);
        *drafter = (struct link_drafter){0};
        return true;
    }
    if (verdict == DRAFTER_WRONG || !fetch_weights(config, files, drafter, error) ||
        !choose_format(config, is_within, setup, error)) {
        error_prefix(error, FLAG);
        return false;
    }
    log_info("drafts come from %s and the lookup", names[drafter->model.drafter.kind]);
    return true;
}
