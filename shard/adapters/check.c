#include "shard/adapters/check.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "shard/load/check.h"

struct checker {
    const struct adapter_files *files;
    const struct adapted_module *module;
    bool *used; /* [the adapter's tensors] */
    struct error *error;
};

/* `columns` is 0 for a vector. */
static bool check_tensor(struct checker *checker, const struct tensor *tensor, const char *role, int32_t rows,
                         int32_t columns)
{
    if (!tensor)
        return FAIL(checker->error, "the %s of %s is missing from " ADAPTER_WEIGHTS_FILE, role,
                    checker->module->path.text);
    checker->used[tensor - checker->files->tensors.tensors.items] = true;
    const int64_t wanted[] = {rows, columns};
    return load_check_tensor(tensor, wanted, columns ? 2 : 1,
                             "the base model and " ADAPTER_CONFIG_FILE " imply", checker->error);
}

static bool check_vocabulary(const struct checker *checker, const struct tensor_spec *spec)
{
    const struct adapted_module *found = checker->module;
    const struct tensor *tensor = found->whole ? found->whole : spec->is_embedding ? found->a : found->b;
    int32_t vocabulary = checker->files->base.config->vocabulary_size;
    int64_t size = tensor && tensor->rank == 2 ? tensor->shape[tensor == found->a] : vocabulary;
    if (size != vocabulary)
        return FAIL(
            checker->error,
            "tensor %s is for %" PRId64 " tokens and the base model has %d; an adapter with a "
            "changed vocabulary size must have saved its embedding and head, and be served as the model",
            tensor->name, size, vocabulary);
    int32_t stored = checker->files->base.config->stored_vocabulary_size;
    return found->whole || stored == 0 || stored >= vocabulary ||
           FAIL(checker->error,
                "it has added tokens, but has not saved their rows of %s; put that in modules_to_save, or "
                "merge the adapter into its base",
                found->path.text);
}

static bool check_classifier(struct checker *checker, const struct adapter_target *target)
{
    const struct adapted_module *found = checker->module;
    int32_t labels = checker->files->config.labels;
    int32_t served = checker->files->base.config->task.outputs;
    if (labels > 0 && labels != served)
        return FAIL(checker->error,
                    "the adapter's classifier has %d labels and this server's has %d; serve the adapter as "
                    "the model, or give --hf-overrides its num_labels",
                    labels, served);
    return !found->bias || check_tensor(checker, found->bias, "bias", target->outputs[0].size, 0);
}

static bool check_module(struct checker *checker, const struct adapter_target *target)
{
    const struct adapter_files *files = checker->files;
    const struct adapted_module *found = checker->module;
    int32_t inputs = target->inputs.size;
    int32_t outputs = found->base.tensor_rows;
    if (target_is_classifier(target) && !check_classifier(checker, target))
        return false;
    if (target->spec->has_token_rows && !check_vocabulary(checker, target->spec))
        return false;
    if (found->whole &&
        !check_tensor(checker, found->whole, "weight", found->base.transposed ? inputs : outputs,
                      found->base.transposed ? outputs : inputs))
        return false;
    if (!found->a && !found->b &&
        (target_may_be_saved(target) || !adapter_config_names_target(&files->config, found->path.text)))
        return true;
    int32_t rank = adapter_config_scaling(&files->config, found->path.text).rank;
    if (rank < 1)
        return FAIL(checker->error, "rank_pattern gives %s the rank %d", found->path.text, rank);
    return check_tensor(checker, found->a, "lora_A", rank, inputs) &&
           check_tensor(checker, found->b, "lora_B", outputs, rank) &&
           (!files->config.dora ||
            check_tensor(checker, found->magnitude, "lora_magnitude_vector", outputs, 0));
}

/* With a resized vocabulary, PEFT saves each of modules_to_save under two more names, and loads neither. */
static bool is_second_copy(const struct adapter_files *files, const char *name)
{
    static const char *const suffixes[] = {".modules_to_save.weight", ".original_module.weight"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        const char *suffix = strstr(name, suffixes[i]);
        if (!suffix)
            continue;
        struct tensor_name plain;
        snprintf(plain.text, sizeof plain.text, "%.*s.weight", (int)(suffix - name), name);
        return checkpoint_find(&files->tensors, plain.text);
    }
    return false;
}

/* Lists of targets also catch modules that are never run, such as BERT's pooler beside an embedding. */
static bool check_unused(const struct adapter_files *files, const char *name, struct error *error)
{
    if (is_second_copy(files, name))
        return true;
    bool has_tower = files->base.config->tower.kind != TOWER_NONE;
    if (has_tower && (strstr(name, "vision") || strstr(name, "visual.") || strstr(name, "connector.")))
        return FAIL(
            error,
            "tensor %s adapts the vision tower, which is not supported; target only the language model, "
            "or merge the adapter into its base",
            name);
    if (!has_tower && strncmp(name, PEFT_PREFIX, strlen(PEFT_PREFIX)) == 0 &&
        locate_family_ignores(&files->base, name + strlen(PEFT_PREFIX)))
        return true;
    if (stack_find_block(&files->base.config->stack, BLOCK_EXPERTS) >= 0 &&
        (strstr(name, ".mlp.") || strstr(name, "moe.") || strstr(name, "experts.") ||
         strstr(name, "router.")))
        return FAIL(
            error,
            "tensor %s adapts experts or their router, which is not supported; target only attention, or "
            "merge the adapter into its base",
            name);
    if (files->config.labels > 0 && (strstr(name, "score.") || strstr(name, "classifier.")))
        return FAIL(error,
                    "tensor %s is of a classifier that this server does not run; serve the adapter as the "
                    "model, or give --task classify",
                    name);
    return FAIL(error,
                "tensor %s is unexpected: an adapter may change the base model's linear layers, and its "
                "embedding and heads, which alone may be in modules_to_save",
                name);
}

bool adapter_check_tensors(const struct adapter_files *files, const struct adapter_layout *whole,
                           struct error *error)
{
    size_t count = files->tensors.tensors.count;
    struct checker checker = {.files = files, .used = memory_new(count, sizeof(bool)), .error = error};
    bool ok = count > 0 || FAIL(error, ADAPTER_WEIGHTS_FILE " has no tensors");
    for (size_t i = 0; ok && i < whole->targets.count; i++) {
        const struct adapter_target *target = &whole->targets.items[i];
        for (int part = 0; ok && part < target->site.part_count; part++) {
            struct adapted_module module = adapter_find_module(files, target, part);
            checker.module = &module;
            ok = check_module(&checker, target);
        }
    }
    for (size_t i = 0; ok && i < count; i++)
        ok = checker.used[i] || check_unused(files, files->tensors.tensors.items[i].name, error);
    free(checker.used);
    return ok;
}
