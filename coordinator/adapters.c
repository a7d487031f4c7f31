#include "coordinator/adapters.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "model/tasks/traits.h"

/* By default, up to this many of the command line's adapters all stay resident. */
#define MOST_AUTOMATIC_SLOTS 32

/* The rows for prompt adapters in the shards' row store. Rows that do not fit are sent again when needed. */
#define SUPPLIED_ROWS 1024

struct start {
    struct adapter_registry *registry;
    struct model_names model;
    ARRAY(struct link_trial) trials; /* one for each LoRA adapter */
    int32_t rank;
    bool has_prompts;
    bool saves_modules;
};

static bool enter(struct start *start, struct adapter *adapter, struct error *error)
{
    if (adapter->key) {
        struct link_trial trial = {.order = adapter_order(adapter, 1)};
        snprintf(trial.name, sizeof trial.name, "%s", adapter->name);
        ARRAY_PUSH(&start->trials, trial);
    }
    start->rank = MAX(start->rank, adapter->rank);
    start->has_prompts |= adapter->virtual_tokens > 0;
    start->saves_modules |= adapter->saves_modules;
    bool ok = adapter_registry_enter(start->registry, adapter, ORIGIN_START, false, error);
    adapter_release(adapter);
    return ok;
}

static bool add(struct start *start, const char *name, const char *source, struct error *error)
{
    bool is_taken = start->model.base->adapter_folder && strcmp(name, start->model.base->model) == 0;
    for (int32_t i = 0; i < start->model.names.count; i++)
        is_taken |= strcmp(name, start->model.names.items[i]) == 0;
    if (is_taken)
        return FAIL(error, "`%s` is the model's own name; give the adapter another", name);
    struct adapter_failure failure;
    struct adapter *adapter = adapter_registry_open(start->registry, name, source, &failure);
    return adapter ? enter(start, adapter, error) : FAIL(error, "%s", failure.error.message);
}

static bool add_json(struct start *start, const char *text, struct error *error)
{
    cJSON *json = json_parse(text, strlen(text), error);
    bool ok = json;
    bool is_list = cJSON_IsArray(json);
    for (const cJSON *item = is_list ? json->child : json; ok && item; item = is_list ? item->next : NULL) {
        const char *name = json_get_string(item, "name");
        const char *path = json_get_string(item, "path");
        ok = name && path ? add(start, name, path, error)
                          : FAIL(error, "an adapter's JSON needs a name and a path");
    }
    cJSON_Delete(json);
    return ok;
}

static bool add_pair(struct start *start, const char *text, struct error *error)
{
    const char *sign = strchr(text, '=');
    if (!sign || !sign[1])
        return FAIL(error, "\"%s\" must be NAME=PATH, or JSON with a name and a path", text);
    char *name = memory_duplicate_string(text);
    name[sign - text] = '\0';
    bool ok = add(start, name, sign + 1, error);
    free(name);
    return ok;
}

static bool add_all(struct start *start, const char *flag, struct name_list list, struct error *error)
{
    for (int32_t i = 0; i < list.count; i++) {
        const char *text = list.items[i] + strspn(list.items[i], " \n\t");
        if (!(*text == '{' || *text == '[' ? add_json : add_pair)(start, text, error)) {
            error_prefix(error, "%s", flag);
            return false;
        }
    }
    return true;
}

/* An adapter that was trained with added tokens has saved its whole embedding and head, with a different
 * vocabulary size. The model takes that size, and so can serve neither the base model nor other adapters. */
static void take_vocabulary(const struct adapter *adapter, struct link_setup *setup)
{
    struct model_config *model = &setup->model;
    if (adapter->vocabulary_size == 0 || adapter->vocabulary_size == model->vocabulary_size)
        return;
    log_info("it has %d tokens and its base has %d, so only the adapter is served", adapter->vocabulary_size,
             model->vocabulary_size);
    model->stored_vocabulary_size = model->vocabulary_size;
    model->vocabulary_size = adapter->vocabulary_size;
    setup->options.lora_saved_modules = true;
}

static bool add_model(struct start *start, struct link_setup *setup, struct error *error)
{
    const struct model_names *model = &start->model;
    struct adapter *adapter = adapter_open(model->names.items[0], model->given, model->base->adapter_folder,
                                           !file_is_folder(model->given), setup, error);
    if (!adapter)
        return false;
    log_info("%s is an adapter for %s", model->given, model->base->model);
    take_vocabulary(adapter, setup);
    return enter(start, adapter, error);
}

static void keep_room(const struct start *start, bool is_open, struct link_setup *setup)
{
    struct engine_options *engine = &setup->options;
    if (!is_open && setup->trial_count == 0)
        engine->max_loras = 0;
    else if (engine->max_loras == 0)
        engine->max_loras =
            MAX(MIN(setup->trial_count, MOST_AUTOMATIC_SLOTS), is_open ? ADAPTERS_USUAL_SLOTS : 1);
    if (engine->max_lora_rank == 0)
        engine->max_lora_rank = MIN(MAX(start->rank, is_open ? ADAPTERS_USUAL_RANK : 1), ADAPTER_MAX_RANK);
    engine->lora_saved_modules |= start->saves_modules;
    if (start->has_prompts || (is_open && task_traits(&setup->model.task)->takes_supplied_rows))
        engine->supplied_rows = MAX(engine->supplied_rows, SUPPLIED_ROWS);
    if (engine->max_loras > 0)
        log_info("adapters: %d slot%s, up to rank %d", engine->max_loras, engine->max_loras == 1 ? "" : "s",
                 engine->max_lora_rank);
}

bool adapters_start(const struct adapter_options *options, bool clients_name_paths, struct model_names model,
                    struct link_setup *setup, struct adapter_registry **registry, struct error *error)
{
    bool is_open = options->folder || clients_name_paths;
    if (options->folder && !file_is_folder(options->folder))
        return FAIL(error, "--lora-dir is %s, which is not a folder", options->folder);
    bool has_others = is_open || options->modules.count || options->prompt_modules.count;
    if (has_others || model.base->adapter_folder)
        *registry = adapter_registry_create(options->folder, setup);
    struct start start = {.registry = *registry, .model = model};
    bool ok = (!model.base->adapter_folder || add_model(&start, setup, error)) &&
              (!setup->model.stored_vocabulary_size || !has_others ||
               FAIL(error,
                    "%s has another vocabulary size than its base, so no other adapter can be served beside "
                    "it; leave out --lora-modules, --prompt-adapters, --lora-dir and --allow-runtime-lora",
                    model.given)) &&
              add_all(&start, "--lora-modules", options->modules, error) &&
              add_all(&start, "--prompt-adapters", options->prompt_modules, error);
    setup->trials = start.trials.items;
    setup->trial_count = (int32_t)start.trials.count;
    if (!ok)
        return false;
    keep_room(&start, is_open, setup);
    setup->model.task.head_from_adapters &= setup->options.max_loras > 0;
    return true;
}
