/* --speculative-config, as vLLM has it. */
#pragma once

#include "coordinator/engine/generation.h"

enum draft_method {
    METHOD_LOOKUP,   /* alone; it also runs beside each of the others */
    METHOD_OF_MODEL, /* not named, so the drafter's config.json decides */
    METHOD_DRAFT_MODEL,
    METHOD_EAGLE3,
    METHOD_MTP,
};

/* The strings point into `root`, and are NULL where they were not given. */
struct speculative_config {
    cJSON *root;
    struct speculation_options options;
    enum draft_method method;
    const char *model;
    const char *revision;
    const char *subfolder;
    enum weight_format quantization; /* of the drafter */
};

/* `text` is the flag's value, or NULL. Logs each setting that has no effect, and a method that does not exist
 * here. Free the config even after a failure. */
bool speculative_config_read(struct speculative_config *config, const char *text, struct error *error);
void speculative_config_free(struct speculative_config *config);
