#include "shard/adapters/files.h"

#include <stdio.h>

static const struct tensor *find(const struct adapter_files *files, const struct tensor_name *path,
                                 const char *suffix)
{
    char name[sizeof path->text + 64];
    snprintf(name, sizeof name, PEFT_PREFIX "%s.%s", path->text, suffix);
    return checkpoint_find(&files->tensors, name);
}

static struct adapted_module find_under(const struct adapter_files *files, struct name_prefixes prefixes,
                                        const struct tensor_spec *spec, int part)
{
    struct locator locator = files->base;
    locator.prefixes = prefixes;
    struct tensor_name path = locate_name(&locator, spec, part);
    *strrchr(path.text, '.') = '\0';
    struct adapted_module found = {
        .path = path,
        .a = find(files, &path, spec->is_embedding ? "lora_embedding_A" : "lora_A.weight"),
        .b = find(files, &path, spec->is_embedding ? "lora_embedding_B" : "lora_B.weight"),
        .magnitude = find(files, &path, "lora_magnitude_vector")};
    if (spec->scope != SCOPE_LAYER)
        found.whole = find(files, &path, found.a ? "base_layer.weight" : "weight");
    if (spec->owner == OWNER_TASK_HEAD)
        found.bias = find(files, &path, found.a ? "base_layer.bias" : "bias");
    return found;
}

/* A module's path depends on the class that transformers gave the model, and not on the checkpoint. */
static struct adapted_module find_anywhere(const struct adapter_files *files, const struct tensor_spec *spec,
                                           int part)
{
    const struct tensor_names *names = &files->base.family->names;
    struct name_prefixes others[FAMILY_MAX_PREFIXES + 2] = {{"", ""}, locate_usual_prefixes[0]};
    memcpy(others + 2, names->prefixes, sizeof names->prefixes);
    struct adapted_module usual = find_under(files, files->base.prefixes, spec, part);
    struct adapted_module found = usual;
    for (size_t i = 0; !found.a && !found.b && !found.whole; i++) {
        if (i == COUNT_OF(others) || !others[i].body)
            return usual;
        found = find_under(files, others[i], spec, part);
    }
    return found;
}

const struct tensor *adapter_find_base_bias(const struct adapter_files *files,
                                            const struct adapter_target *target)
{
    struct tensor_spec bias = *target->spec;
    bias.kind = TENSOR_BIAS;
    return locate(&files->base, &bias, 0).tensor;
}

struct adapted_module adapter_find_module(const struct adapter_files *files,
                                          const struct adapter_target *target, int part)
{
    const struct tensor_spec *spec = target->spec;
    struct adapted_module found = find_anywhere(files, spec, part);
    if (spec->has_token_rows && files->base.config->embedding.tied && !found.whole) {
        /* `modules_to_save` unties the embedding and the head. But if the twin is a LoRA target, its saved
         * base layer stays tied, and so replaces this module too. */
        struct adapted_module twin =
            find_anywhere(files, spec->is_embedding ? &locate_output_head : &locate_embedding, 0);
        found.whole = twin.a ? twin.whole : NULL;
    }
    found.base = locate(&files->base, spec, part);
    if (spec->is_embedding) {
        found.base.transposed = true;
        found.base.tensor_rows = target->outputs[0].size;
    }
    return found;
}
