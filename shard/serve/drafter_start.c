#include "shard/serve/drafter_start.h"

#include <stdlib.h>

#include "base/file.h"
#include "checkpoint/quantized_tensor.h"
#include "hub/hub.h"
#include "shard/load/check.h"

static bool blame_drafter(bool ok, struct error *error)
{
    if (!ok)
        error_prefix(error, "the drafter");
    return ok;
}

/* A hub model is pinned to the coordinator's commit, which names its snapshot. */
char *drafter_find_folder(const struct link_drafter *order, const char *served_folder, struct error *error)
{
    if (*order->subfolder)
        return file_join(served_folder, order->subfolder);
    if (!*order->repository)
        return memory_duplicate_string(*order->folder ? order->folder : served_folder);
    char *folder =
        hub_resolve(order->repository, strrchr(order->folder, '/') + 1, HUB_CONFIG | HUB_WEIGHTS, error);
    blame_drafter(folder, error);
    return folder;
}

bool drafter_open(struct checkpoint *checkpoint, const char *folder, const struct link_drafter *order,
                  struct error *error)
{
    struct checkpoint_types unused; /* its weights take the type of its target's */
    if (file_hash(folder, "config.json") != order->config_hash)
        return FAIL(error, "%s/config.json differs from the coordinator's; give both the same drafter",
                    folder);
    return blame_drafter(load_open(checkpoint, folder, &order->model, error) &&
                             quantized_tensors_join(checkpoint, &order->model.quantization, error) &&
                             load_check(checkpoint, &order->model, &unused, error),
                         error);
}

void drafter_create_model(struct started_drafter *drafter, struct model *target)
{
    drafter->model = model_create(drafter->slice, target->backend);
    if (!drafter_reads_features(&drafter->config.drafter))
        return;
    drafter->model.target = target;
    target->drafter = &drafter->model;
}

bool drafter_create_weights(struct started_drafter *drafter, const struct weight_source *source,
                            uint64_t *bytes, struct error *error)
{
    struct model *model = &drafter->model;
    return blame_drafter(
        load_create_weights(model, source, bytes, error) &&
            (model_bind_weights(model) ||
             FAIL(error, "too little memory on %s for its layers; free some", model->backend->device)),
        error);
}

/* No reply depends on these weights, so they are no part of the group's identity. */
bool drafter_fill_weights(const struct started_drafter *drafter, const struct weight_source *source,
                          struct error *error)
{
    struct identity unused = identity_create(drafter->slice);
    bool ok = load_fill_weights(&drafter->model, source, &unused, error);
    identity_free(&unused);
    return blame_drafter(ok, error);
}

void drafter_free_model(struct started_drafter *drafter)
{
    model_free(&drafter->model);
    model_slice_free(drafter->slice);
    drafter->slice = NULL;
}
