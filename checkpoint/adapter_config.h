/* A PEFT adapter's folder, checked as far as is possible without the base model. The shards check the tensors
 * when they load the adapter. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "model/task_config.h"

#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"

enum {
    ADAPTER_MAX_RANK = 512,
    ADAPTER_MAX_SLOTS = 1024,
};

enum adapter_kind {
    ADAPTER_LORA,
    ADAPTER_PROMPT, /* PROMPT_TUNING or P_TUNING: rows that go before the prompt */
};

/* `rank_pattern` or `alpha_pattern`, in file order. */
typedef ARRAY(struct adapter_override) adapter_overrides;

struct adapter_config {
    enum adapter_kind kind;
    /* A hash of the config and of every tensor's bytes, so it is equal on every host that has the same files.
     * It is 0 unless `adapter_config_load` was given `tensors`. */
    uint64_t fingerprint;
    cJSON *json;            /* owns the strings below, each of which may be NULL */
    const char *base_model; /* a folder or a hub id */
    const char *base_revision;
    const char *task_type;

    int32_t virtual_tokens; /* only for a prompt adapter; the fields below are only for LoRA */

    int32_t rank;
    double alpha;
    bool rank_stabilized;
    bool dora;
    adapter_overrides ranks;
    adapter_overrides alphas;
    int32_t largest_rank;    /* among its tensors */
    int32_t labels;          /* of the classifier that it saved, or 0 */
    int32_t vocabulary_size; /* of the whole embedding that it saved, or 0 */
    bool saves_modules; /* `modules_to_save` has a large matrix: see `engine_options.lora_saved_modules` */
};

/* Refuses, by name, any option that is on and would be computed wrongly. `tensors` may be NULL; otherwise it
 * gets the open file, for `safetensors_close`. After a failure there is nothing to free. Thread-safe. */
bool adapter_config_load(const char *folder, struct adapter_config *config, struct checkpoint *tensors,
                         struct error *error);
void adapter_config_free(struct adapter_config *config);

/* `folder` is NULL if there is no adapter. `task` keeps the pointer to `folder`. */
bool adapter_config_read_task(const char *folder, struct adapter_task *task, struct error *error);

/* Fails if the adapter's rank is above --max-lora-rank. */
bool adapter_config_check_rank(const struct adapter_config *config, int32_t max_rank, struct error *error);

/* For the module with this path, such as model.layers.0.self_attn.q_proj, y = W x + scale B A x. */
struct adapter_scaling {
    int32_t rank;
    double scale;
};

struct adapter_scaling adapter_config_scaling(const struct adapter_config *config, const char *module);

/* Whether the config plainly says that this module is adapted. Regular expressions, exclusions and lists of
 * layers are left to the saved tensors. */
bool adapter_config_names_target(const struct adapter_config *config, const char *module);
