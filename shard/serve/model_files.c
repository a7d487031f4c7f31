#include "shard/serve/model_files.h"

#include <stdlib.h>

#include "base/activity.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/quantized_tensor.h"
#include "hub/base.h"
#include "shard/load/check.h"
#include "shard/load/spare_tensors.h"
#include "shard/load/tied_head.h"
#include "shard/serve/agreement.h"
#include "shard/serve/drafter_start.h"

/* What a shard tells all the others. */
struct sighting {
    uint64_t checkpoint_hash; /* of samples, or of all the contents */
    uint64_t files_hash;      /* says which files on this host are open */
    char host[LINK_HOST_BYTES];
};

struct opening {
    struct model_files *files;
    struct checkpoint *checkpoint;
    const struct link_setup *setup;
    const char *own_model;
    struct collectives *job;
    struct error *error;
    struct sighting mine;
    bool leads_host; /* this shard is the job's first on its host */
    char *folder;
    char *drafter_folder;
};

/* One for each shard; the caller frees them. */
static struct sighting *gather_sightings(const struct opening *opening)
{
    struct sighting *all = memory_new((size_t)opening->job->count, sizeof *all);
    opening->job->all_gather(opening->job, &opening->mine, all, sizeof *all);
    return all;
}

static bool meet(struct opening *opening)
{
    struct sighting *all = gather_sightings(opening);
    opening->leads_host = true;
    for (int32_t rank = 0; rank < opening->job->rank; rank++)
        opening->leads_host = opening->leads_host && strcmp(all[rank].host, opening->mine.host) != 0;
    free(all);
    return true;
}

/* A hub model is pinned to the coordinator's commit, which names its snapshot. */
static bool find_files(struct opening *opening)
{
    const struct link_setup *setup = opening->setup;
    if (opening->folder || opening->files->is_dummy)
        return true;
    const char *model = opening->own_model   ? opening->own_model
                        : *setup->repository ? setup->repository
                                             : setup->folder;
    const char *commit = strcmp(model, setup->repository) == 0 ? strrchr(setup->folder, '/') + 1 : NULL;
    opening->folder = hub_resolve_base(model, commit, HUB_CONFIG | HUB_WEIGHTS, NULL, opening->error);
    if (!opening->folder || !setup->drafter.model.drafter.kind)
        return opening->folder;
    opening->drafter_folder = drafter_find_folder(&setup->drafter, opening->folder, opening->error);
    return opening->drafter_folder;
}

static bool download_once_per_host(struct opening *opening)
{
    return !opening->leads_host || find_files(opening);
}

static bool open_checkpoint(struct opening *opening)
{
    const struct model_config *config = &opening->setup->model;
    struct ending ending = ending_of(config);
    if (config->encoder && ending.reads_output_head)
        return FAIL(opening->error, "the model is an encoder, which %s; choose another --task",
                    ending.kind == ENDING_SAMPLE ? "cannot generate text"
                                                 : "has no output head to compare tokens with");
    if (opening->files->is_dummy) {
        opening->files->dtype = config->dtype == DTYPE_AUTO ? DTYPE_BFLOAT16 : config->dtype;
        return true;
    }
    if (!find_files(opening))
        return false;
    if (file_hash(opening->folder, "config.json") != opening->setup->config_hash)
        return FAIL(opening->error, "%s/config.json differs from the coordinator's; give both the same model",
                    opening->folder);
    if (!load_open(opening->checkpoint, opening->folder, config, opening->error))
        return false;
    opening->mine.checkpoint_hash = fingerprint_samples(opening->checkpoint);
    opening->mine.files_hash = fingerprint_files(opening->checkpoint);
    return true;
}

/* Shards of one group load different slices, so what they load cannot show that their files differ elsewhere.
 * Across hosts only samples are compared, since more would have every host read the whole model. Shards of
 * one host usually open the very same files; where they have not, all of the contents are compared. */
static bool hash_copies(struct opening *opening)
{
    struct sighting *all = gather_sightings(opening);
    bool has_copies = false;
    for (int32_t rank = 1; rank < opening->job->count; rank++)
        for (int32_t other = 0; other < rank; other++)
            has_copies |=
                all[rank].files_hash != all[other].files_hash && strcmp(all[rank].host, all[other].host) == 0;
    free(all);
    return !has_copies ||
           fingerprint_contents(opening->checkpoint, &opening->mine.checkpoint_hash, opening->error);
}

static bool compare_checkpoints(struct opening *opening)
{
    struct sighting *all = gather_sightings(opening);
    bool ok = true;
    for (int32_t rank = 1; ok && rank < opening->job->count; rank++)
        ok = all[rank].checkpoint_hash == all[0].checkpoint_hash ||
             FAIL(opening->error,
                  "shard %d on %s has another checkpoint than shard 0 on %s; give all the same files", rank,
                  all[rank].host, all[0].host);
    free(all);
    return ok;
}

static bool check_tensors(struct opening *opening)
{
    struct checkpoint_types types;
    if (!load_check(opening->checkpoint, &opening->files->config, &types, opening->error))
        return false;
    bool widens = types.has_others && opening->setup->options.compute.dtype == DTYPE_FLOAT32;
    opening->files->dtype = widens ? DTYPE_FLOAT32 : types.matrices;
    return true;
}

static bool check_checkpoint(struct opening *opening)
{
    if (opening->files->is_dummy)
        return true;
    bool ok =
        quantized_tensors_join(opening->checkpoint, &opening->setup->model.quantization, opening->error) &&
        check_tensors(opening);
    if (ok && opening->job->rank == 0)
        spare_tensors_report(opening->checkpoint);
    return ok;
}

static bool untie_other_head(struct opening *opening)
{
    struct collectives *job = opening->job;
    struct model_config *config = &opening->files->config;
    if (opening->files->is_dummy)
        return true;
    bool differs;
    bool ok = tied_head_compare(opening->checkpoint, config, (struct range){job->rank, job->count}, &differs,
                                opening->error);
    bool *all = memory_new((size_t)job->count, sizeof *all);
    job->all_gather(job, &differs, all, sizeof differs);
    differs = memchr(all, true, (size_t)job->count);
    free(all);
    if (!ok || !differs)
        return ok;
    if (job->rank == 0)
        log_warning(
            "config.json ties the embeddings, but the checkpoint's lm_head differs from its embedding, "
            "so both are used; set tie_word_embeddings to false");
    config->embedding.tied = false;
    return check_tensors(opening);
}

static bool check_drafter(struct opening *opening)
{
    const struct link_drafter *order = &opening->setup->drafter;
    int32_t shards = opening->setup->options.layout.tensor_shards;
    if (!order->model.drafter.kind)
        return true;
    if (shards > model_config_most_shards(&order->model))
        return FAIL(opening->error,
                    "%d shards are too many for the drafter: each needs a query head and it has %d; lower "
                    "--tensor-parallel-size",
                    shards, model_config_most_shards(&order->model));
    return opening->files->is_dummy ||
           drafter_open(&opening->files->drafter_checkpoint, opening->drafter_folder, order, opening->error);
}

/* Each may make collective calls, so the shards agree on success before any enters the next. */
static const struct {
    bool (*run)(struct opening *opening);
    const char *name;
} phases[] = {
    {meet, "waiting for the other shards"},         {download_once_per_host, "fetching the model"},
    {open_checkpoint, "opening the checkpoint"},    {hash_copies, "hashing its copy of the checkpoint"},
    {compare_checkpoints, "comparing checkpoints"}, {check_checkpoint, "checking the checkpoint"},
    {untie_other_head, "comparing the tied head"},  {check_drafter, "checking the drafter"},
};

struct model_files *model_files_open(const struct link_setup *setup, const char *own_model,
                                     struct collectives *job, struct error *error)
{
    struct model_files *files = memory_new(1, sizeof *files);
    files->number = setup->weights_number;
    files->config = setup->model;
    files->is_dummy = setup->options.load_format == LOAD_DUMMY;
    struct opening opening = {files, &files->checkpoint, setup, setup->has_other_folder ? NULL : own_model,
                              job,   .error = error};
    agreement_name_host(opening.mine.host);
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(phases); i++) {
        activity_enter(phases[i].name);
        ok = agreement_reach(job, phases[i].run(&opening), error);
    }
    free(opening.folder);
    free(opening.drafter_folder);
    if (ok)
        return files;
    model_files_close(files);
    return NULL;
}

void model_files_close(struct model_files *files)
{
    if (!files)
        return;
    checkpoint_close(&files->checkpoint);
    checkpoint_close(&files->drafter_checkpoint);
    free(files);
}
