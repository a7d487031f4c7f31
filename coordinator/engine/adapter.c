#include "coordinator/engine/adapter.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

#include "base/file.h"
#include "coordinator/schedule/attachment.h"
#include "model/tasks/traits.h"

#define PROMPT_TENSOR "prompt_embeddings"

uint64_t adapter_stamp(const char *folder)
{
    static const char *const files[] = {ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE};
    uint64_t stamp = 0;
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        char *path = file_join(folder, files[i]);
        struct stat status;
        bool is_regular = stat(path, &status) == 0 && S_ISREG(status.st_mode);
        free(path);
        if (!is_regular)
            return 0;
        int64_t facts[] = {(int64_t)status.st_ino, status.st_size, status.st_ctim.tv_sec,
                           status.st_ctim.tv_nsec};
        for (size_t fact = 0; fact < COUNT_OF(facts); fact++)
            stamp = random_at(stamp, (uint64_t)facts[fact]);
    }
    return stamp | 1;
}

static bool read_lora(struct adapter *adapter, const struct adapter_config *config,
                      const struct engine_options *options, struct error *error)
{
    static atomic_uint_fast64_t readings;
    adapter->key = random_at(0, atomic_fetch_add(&readings, 1));
    adapter->rank = config->largest_rank;
    adapter->saves_modules = config->saves_modules;
    adapter->vocabulary_size = config->vocabulary_size;
    return options->max_lora_rank == 0 || adapter_config_check_rank(config, options->max_lora_rank, error);
}

static bool check_prompt(const struct tensor *tensor, int32_t rows, const struct model_config *model,
                         struct error *error)
{
    if (!task_traits(&model->task)->takes_supplied_rows)
        return FAIL(error, "prompt tuning is supported only for a model that generates");
    if (!tensor || tensor->rank != 2 || tensor->dtype == DTYPE_AUTO)
        return FAIL(error, ADAPTER_WEIGHTS_FILE " has no matrix of floats called " PROMPT_TENSOR);
    if (tensor->shape[0] != rows || tensor->shape[1] != model->stack.hidden_size)
        return FAIL(error,
                    PROMPT_TENSOR " has the shape [%" PRId64 ", %" PRId64
                                  "]; num_virtual_tokens and this model make it [%d, %d]",
                    tensor->shape[0], tensor->shape[1], rows, model->stack.hidden_size);
    return rows + 2 <= model->max_context ||
           FAIL(error, "its %d virtual tokens leave no room in the model's context of %d", rows,
                model->max_context);
}

static bool read_prompt(struct adapter *adapter, int32_t rows, const struct checkpoint *tensors,
                        const struct model_config *model, struct error *error)
{
    const struct tensor *tensor = checkpoint_find(tensors, PROMPT_TENSOR);
    if (!check_prompt(tensor, rows, model, error))
        return false;
    for (const struct tensor *other = tensors->tensors.items;
         other < tensors->tensors.items + tensors->tensors.count; other++)
        if (other != tensor)
            return FAIL(error, "a prompt adapter with other tensors, such as %s, is not supported",
                        other->name);
    size_t count = (size_t)rows * (size_t)model->stack.hidden_size;
    void *stored = memory_new(count, dtype_size(tensor->dtype));
    float *vectors = memory_new(count, sizeof *vectors);
    bool ok = safetensors_read(tensors, tensor, (struct range){0, rows},
                               (struct range){0, model->stack.hidden_size}, stored, error);
    dtype_convert(vectors, DTYPE_FLOAT32, stored, tensor->dtype, count);
    for (size_t i = 0; ok && i < count; i++)
        ok = isfinite(vectors[i]) || FAIL(error, PROMPT_TENSOR " has values that are not finite");
    adapter->virtual_tokens = rows;
    adapter->rows = ok ? attachment_of_vectors(vectors, rows, model->stack.hidden_size) : NULL;
    free(stored);
    free(vectors);
    return ok;
}

struct adapter *adapter_open(const char *name, const char *source, const char *folder, bool is_from_hub,
                             const struct link_setup *setup, struct error *error)
{
    struct adapter *adapter = memory_new(1, sizeof *adapter);
    *adapter = (struct adapter){.holders = 1,
                                .name = memory_duplicate_string(name),
                                .source = memory_duplicate_string(source),
                                .folder = memory_duplicate_string(folder),
                                .is_from_hub = is_from_hub,
                                .created = time(NULL),
                                .stamp = adapter_stamp(folder)};
    struct adapter_config config;
    struct checkpoint tensors;
    /* Opening a named pipe would block for ever. */
    bool ok = (adapter->stamp || !file_exists(folder, ADAPTER_CONFIG_FILE) ||
               !file_exists(folder, ADAPTER_WEIGHTS_FILE) ||
               FAIL(error, ADAPTER_CONFIG_FILE " and " ADAPTER_WEIGHTS_FILE " must be regular files")) &&
              adapter_config_load(folder, &config, &tensors, error);
    if (ok) {
        adapter->fingerprint = config.fingerprint;
        ok = config.kind == ADAPTER_LORA
                 ? read_lora(adapter, &config, &setup->options, error)
                 : read_prompt(adapter, config.virtual_tokens, &tensors, &setup->model, error);
        safetensors_close(&tensors);
        adapter_config_free(&config);
    }
    if (ok)
        return adapter;
    error_prefix(error, "the adapter `%s`", name);
    adapter_release(adapter);
    return NULL;
}

struct link_adapter adapter_order(const struct adapter *adapter, int32_t slot)
{
    struct link_adapter order = {.ticket = adapter->key, .fingerprint = adapter->fingerprint, .slot = slot};
    snprintf(order.folder, sizeof order.folder, "%s", adapter->folder);
    snprintf(order.repository, sizeof order.repository, "%s", adapter->is_from_hub ? adapter->source : "");
    return order;
}

struct adapter *adapter_keep(struct adapter *adapter)
{
    if (adapter)
        atomic_fetch_add(&adapter->holders, 1);
    return adapter;
}

void adapter_release(struct adapter *adapter)
{
    if (!adapter || atomic_fetch_sub(&adapter->holders, 1) > 1)
        return;
    attachment_release(adapter->rows);
    free(adapter->name);
    free(adapter->source);
    free(adapter->folder);
    free(adapter);
}

void adapter_list_free(adapter_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        adapter_release(list->items[i]);
    free(list->items);
}
