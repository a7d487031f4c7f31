/* Turns the model that a user names into a folder of files. Downloads go into the standard Hugging Face
 * cache, which huggingface_hub reads and writes too; any number of processes may share it. */
#pragma once

#include "base/error.h"

enum hub_files {
    HUB_CONFIG = 1,    /* config.json, generation_config.json, sentence-transformers' settings */
    HUB_TOKENIZER = 2, /* tokenizer.json, its settings, chat templates */
    HUB_WEIGHTS = 4,   /* model.safetensors, or the index and the files that it names; Dense modules */
    HUB_REFRESH = 8,   /* ask the hub which commit the revision names today */
    HUB_ADAPTER = 16,  /* adapter_config.json, adapter_model.safetensors */
    /* If `model` turns out to be an adapter, fetch its files and any tokenizer in place of the requested
     * ones. */
    HUB_OR_ADAPTER = 32,
};

/* `model` is a folder (returned as an absolute path) or a hub id. `revision` may be NULL. Returns the
 * snapshot folder, whose last component is the commit; the caller frees it.
 *
 * Without HUB_REFRESH, a revision that the cache knows keeps its commit, and if the files are there too the
 * network is not touched. A missing config.json or missing weights are an error when they are asked for, in a
 * local folder as well; weights in another format get advice on converting them. */
char *hub_resolve(const char *model, const char *revision, unsigned files, struct error *error);

/* Whether a folder that `hub_resolve` gave holds an adapter, and no model. */
bool hub_holds_adapter(const char *folder);
