#include "shard/adapters/files.h"

#include <stdio.h>

static const struct tensor *find(const struct adapter_files *files, const struct tensor_name *path,
                                 const char *suffix)
{
    char name[sizeof path->text + 64];
    snprintf(name, sizeof name, PEFT_PREFIX "%s.%s", path->text, suffix);
    return checkpoint_find(&files->tensors, name);
}

static struct adapted_module find_at(const struct adapter_files *files, struct tensor_name path,
                                     enum module module)
{
    struct adapted_module found = {
        .path = path,
        .a = find(files, &path, module == MODULE_EMBEDDING ? "lora_embedding_A" : "lora_A.weight"),
        .b = find(files, &path, module == MODULE_EMBEDDING ? "lora_embedding_B" : "lora_B.weight"),
        .magnitude = find(files, &path, "lora_magnitude_vector")};
    if (module < MODULE_LAYERS)
        found.whole = find(files, &path, found.a ? "base_layer.weight" : "weight");
    return found;
}

static struct adapted_module find_under(const struct adapter_files *files, struct name_prefixes prefixes,
                                        const struct parameter *parameter, int part)
{
    struct locator locator = files->base;
    locator.prefixes = prefixes;
    struct tensor_name path = locate_name(&locator, parameter, part);
    *strrchr(path.text, '.') = '\0';
    return find_at(files, path, parameter->parts[part].module);
}

/* A module's path depends on the class that transformers gave the model, and not on the checkpoint. */
static struct adapted_module find_anywhere(const struct adapter_files *files,
                                           const struct parameter *parameter, int part)
{
    struct name_prefixes others[FAMILY_MAX_PREFIXES + 2] = {{"", ""}, family_llama.prefixes[0]};
    memcpy(others + 2, files->base.family->prefixes, sizeof files->base.family->prefixes);
    struct adapted_module usual = find_under(files, files->base.prefixes, parameter, part);
    struct adapted_module found = usual;
    for (size_t i = 0; !found.a && !found.b && !found.whole; i++) {
        if (i == COUNT_OF(others) || !others[i].body)
            return usual;
        found = find_under(files, others[i], parameter, part);
    }
    return found;
}

const struct tensor *adapter_find_base(const struct adapter_files *files, const char *module,
                                       const char *suffix)
{
    struct tensor_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", module, suffix);
    return checkpoint_find(files->base.checkpoint, name.text);
}

static struct adapted_module find_classifier(const struct adapter_files *files,
                                             const struct adapter_target *target)
{
    struct tensor_name path;
    snprintf(path.text, sizeof path.text, "%s", target->classifier);
    struct adapted_module found = find_at(files, path, MODULE_HEAD);
    found.bias = find(files, &path, found.a ? "base_layer.bias" : "bias");
    found.base = (struct location){.tensor = adapter_find_base(files, target->classifier, "weight"),
                                   .tensor_rows = target->classifier_outputs};
    return found;
}

struct adapted_module adapter_find_module(const struct adapter_files *files,
                                          const struct adapter_target *target, int part)
{
    if (target->classifier)
        return find_classifier(files, target);
    const struct parameter *parameter = &target->parameter;
    enum module module = parameter->parts[part].module;
    struct adapted_module found = find_anywhere(files, parameter, part);
    struct parameter twin = {.parts = {{module == MODULE_HEAD ? MODULE_EMBEDDING : MODULE_HEAD}}};
    bool tied = module < MODULE_LAYERS && files->base.config->tied_embeddings;
    if (tied && !found.whole) {
        /* `modules_to_save` unties a module. A target's base layer stays one tensor with its twin. */
        struct adapted_module other = find_anywhere(files, &twin, 0);
        found.whole = other.a ? other.whole : NULL;
    }
    found.base = locate(&files->base, parameter, part);
    if (tied && module == MODULE_HEAD)
        found.base.tensor = locate(&files->base, &twin, 0).tensor;
    found.base.transposed |= module == MODULE_EMBEDDING;
    return found;
}
