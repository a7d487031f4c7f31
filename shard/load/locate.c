#include "shard/load/locate.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "checkpoint/quantized_tensor.h"
#include "shard/load/spare_tensors.h"

static const struct parameter embedding = {.parts = {{MODULE_EMBEDDING, AXIS_VOCABULARY}}};
static const struct parameter head = {.parts = {{MODULE_HEAD, AXIS_VOCABULARY}}, .columns = AXIS_HIDDEN};
static const struct parameter final_norm = {.parts = {{MODULE_FINAL_NORM, AXIS_HIDDEN}}};

static const char *module_name(const struct locator *locator, enum module module)
{
    const char *name = locator->family->modules[module];
    return name ? name : family_llama.modules[module];
}

struct tensor_name locate_name(const struct locator *locator, const struct parameter *parameter, int part)
{
    enum module module = parameter->parts[part].module;
    char layer[48] = "";
    char expert[48] = "";
    if (module > MODULE_LAYERS)
        snprintf(layer, sizeof layer, "%s.%d.", module_name(locator, MODULE_LAYERS), parameter->layer);
    if (module > MODULE_EXPERTS)
        snprintf(expert, sizeof expert, "%s.%d.", module_name(locator, MODULE_EXPERTS), parameter->expert);
    struct tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s%s.%s",
             module == MODULE_HEAD ? locator->prefixes.head : locator->prefixes.body, layer, expert,
             module_name(locator, module), parameter->kind == PARAMETER_BIAS ? "bias" : "weight");
    return name;
}

static const struct tensor *find(const struct locator *locator, const struct parameter *parameter, int part)
{
    struct tensor_name name = locate_name(locator, parameter, part);
    const struct tensor *tensor = checkpoint_find(locator->checkpoint, name.text);
    char *suffix = strrchr(name.text, '.');
    if (tensor || !locator->config->post_norms || !strstr(name.text, "LayerNorm."))
        return tensor;
    /* The first BERT checkpoints have TensorFlow's names. Neither is longer than the one that it replaces. */
    snprintf(suffix, strlen(suffix) + 1, parameter->kind == PARAMETER_BIAS ? ".beta" : ".gamma");
    return checkpoint_find(locator->checkpoint, name.text);
}

struct locator locator_create(const struct checkpoint *checkpoint, const struct model_config *config)
{
    const struct family *family = family_of(config);
    const struct name_prefixes *prefixes =
        family->prefixes[0].body ? family->prefixes : family_llama.prefixes;
    struct locator locator = {checkpoint, config, family, prefixes[0], partition_whole(config)};
    for (int i = 1; checkpoint && i < FAMILY_MAX_PREFIXES && prefixes[i].body; i++) {
        struct locator other = locator;
        other.prefixes = prefixes[i];
        if (find(&other, config->post_norms ? &embedding : &final_norm, 0))
            return other;
    }
    return locator;
}

struct location locate(const struct locator *locator, const struct parameter *parameter, int part)
{
    enum module module = parameter->parts[part].module;
    struct location location = {.tensor = find(locator, parameter, part),
                                .transposed = locator->family->transposed_layers && module > MODULE_LAYERS &&
                                              parameter_is_weight(parameter)};
    /* Of two tied tensors, either may be the one that was saved. */
    if (!location.tensor && locator->config->tied_embeddings && module == MODULE_EMBEDDING)
        location.tensor = find(locator, &head, 0);
    for (int other = 0; other < parameter_part_count(parameter); other++) {
        if (strcmp(module_name(locator, parameter->parts[other].module), module_name(locator, module)) != 0)
            continue;
        if (other == part)
            location.first_row = location.tensor_rows;
        location.tensor_rows +=
            axis_slice(locator->config, &locator->whole, parameter->parts[other].rows).count;
    }
    return location;
}

struct tensor_name locate_output_head(const struct locator *locator)
{
    bool tied = locator->config->tied_embeddings && (!locator->checkpoint || find(locator, &embedding, 0));
    return locate_name(locator, tied ? &embedding : &head, 0);
}

bool locate_parts_alike(const struct locator *locator, const struct parameter *parameter)
{
    for (int part = 1; part < parameter_part_count(parameter); part++)
        if (!quantized_alike(locator->checkpoint, find(locator, parameter, 0),
                             find(locator, parameter, part)))
            return false;
    return true;
}

static void write_shape(struct buffer *out, const int64_t *shape, int32_t rank)
{
    buffer_append_byte(out, '[');
    for (int32_t i = 0; i < rank; i++)
        buffer_printf(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    buffer_append_byte(out, ']');
}

bool locate_check_tensor(const struct tensor *tensor, const int64_t *wanted, int32_t rank, const char *source,
                         struct error *error)
{
    if (tensor->rank != rank || memcmp(tensor->shape, wanted, rank * sizeof *wanted) != 0) {
        struct buffer text = {0};
        write_shape(&text, tensor->shape, tensor->rank);
        buffer_printf(&text, ", but %s ", source);
        write_shape(&text, wanted, rank);
        error_format(error, "tensor %s has shape %s; the weights and the config do not match", tensor->name,
                     text.data);
        buffer_free(&text);
        return false;
    }
    if (tensor->dtype == DTYPE_AUTO)
        return FAIL(error, "tensor %s has dtype %s; supported: BF16, F16, F32", tensor->name,
                    tensor->stored_type);
    return true;
}

static bool check_part(const struct locator *locator, const struct parameter *parameter, int part,
                       struct location location, struct error *error)
{
    const struct tensor *tensor = location.tensor;
    if (!tensor)
        return FAIL(error,
                    "tensor %s is missing from the checkpoint; the weights and config.json do not match",
                    locate_name(locator, parameter, part).text);
    if (tensor->quantized && (location.transposed || parameter->parts[part].module == MODULE_EMBEDDING))
        return FAIL(error,
                    "tensor %s is quantized, which is not supported for an embedding or a Conv1D layer",
                    tensor->name);
    int32_t rank = parameter->columns == AXIS_NONE ? 1 : 2;
    int64_t wanted[2];
    bool resized = parameter->parts[part].rows == AXIS_VOCABULARY && locator->config->stored_vocabulary_size;
    wanted[location.transposed] = resized ? locator->config->stored_vocabulary_size : location.tensor_rows;
    wanted[!location.transposed] = axis_slice(locator->config, &locator->whole, parameter->columns).count;
    return locate_check_tensor(tensor, wanted, rank, "config.json implies", error);
}

static bool matches_any(const char *const *patterns, const char *name)
{
    for (int i = 0; i < FAMILY_MAX_IGNORED && patterns[i]; i++)
        if (fnmatch(patterns[i], name, 0) == 0)
            return true;
    return false;
}

bool locate_family_ignores(const struct locator *locator, const char *name)
{
    return matches_any(locator->family->ignored, name) || matches_any(family_llama.ignored, name);
}

bool locate_is_output_head(const struct locator *locator, const char *name)
{
    return strcmp(name, locate_name(locator, &head, 0).text) == 0;
}

bool locate_tied_pair(const struct locator *locator, const struct tensor *pair[2])
{
    enum task_kind task = locator->config->task.kind;
    pair[0] = find(locator, &embedding, 0);
    pair[1] = find(locator, &head, 0);
    return (task == TASK_GENERATE || task == TASK_COMPARE_TOKENS) && locator->config->tied_embeddings &&
           pair[0] && pair[1];
}

/* Marks their tensors in `used`, and widens `dtype` to hold their matrices. */
static bool check_parameters(const struct checkpoint *checkpoint, const struct model_config *config,
                             bool *used, enum dtype *dtype, struct error *error)
{
    struct locator locator = locator_create(checkpoint, config);
    struct decoder_weights unused;
    parameter_list list = parameters_of(config, &locator.whole, &unused);
    bool ok = true;
    for (const struct parameter *parameter = list.items; ok && parameter < list.items + list.count;
         parameter++) {
        for (int part = 0; ok && part < parameter_part_count(parameter); part++) {
            struct location location = locate(&locator, parameter, part);
            const struct tensor *tensor = location.tensor;
            ok = check_part(&locator, parameter, part, location, error);
            if (ok)
                used[tensor - checkpoint->tensors.items] = true;
            /* A router saved in float32 is no reason to double the size of every expert. */
            if (ok && parameter->kind < PARAMETER_FLOAT_MATRIX && !tensor->quantized)
                *dtype = *dtype == DTYPE_AUTO || *dtype == tensor->dtype ? tensor->dtype : DTYPE_FLOAT32;
        }
    }
    free(list.items);
    free(unused.layers);
    return ok;
}

/* A convolution whose stride is its size is a product with each patch, so its weights become a matrix. */
static bool check_tower(struct checkpoint *checkpoint, const struct model_config *config, bool *used,
                        enum dtype *dtype, struct error *error)
{
    struct model_config tower = model_config_of_tower(config);
    struct locator locator = locator_create(checkpoint, &tower);
    struct tensor *patches = (struct tensor *)find(&locator, &embedding, 0);
    const int64_t shape[] = {tower.hidden_size, 3, config->tower.patch_side, config->tower.patch_side};
    /* An earlier check of this checkpoint has already done so. */
    if (patches && !patches->is_flattened) {
        if (!locate_check_tensor(patches, shape, COUNT_OF(shape), "config.json implies", error))
            return false;
        patches->is_flattened = true;
        patches->rank = 2;
        patches->shape[1] = tower.vocabulary_size;
    }
    return check_parameters(checkpoint, &tower, used, dtype, error);
}

bool load_check(struct checkpoint *checkpoint, const struct model_config *config, enum dtype *dtype,
                struct error *error)
{
    struct locator locator = locator_create(checkpoint, config);
    bool *used = memory_new(checkpoint->tensors.count, sizeof *used);
    *dtype = DTYPE_AUTO;
    bool ok = check_parameters(checkpoint, config, used, dtype, error) &&
              (!config->tower.kind || check_tower(checkpoint, config, used, dtype, error));
    const struct tensor *pair[2];
    if (ok && locate_tied_pair(&locator, pair)) {
        ok = check_part(&locator, &head, 0, locate(&locator, &head, 0), error);
        used[pair[1] - checkpoint->tensors.items] = true;
    }
    ok = ok && spare_tensors_check(checkpoint, &locator, used, error);
    free(used);
    return ok;
}

bool load_widens_any(const struct checkpoint *checkpoint, const struct model_config *config)
{
    struct locator locator = locator_create(checkpoint, config);
    struct decoder_weights unused;
    parameter_list list = parameters_of(config, &locator.whole, &unused);
    bool any = false;
    for (size_t i = 0; !any && i < list.count; i++)
        any = !locate_parts_alike(&locator, &list.items[i]);
    free(list.items);
    free(unused.layers);
    return any;
}
