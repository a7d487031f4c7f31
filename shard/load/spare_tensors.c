#include "shard/load/spare_tensors.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "checkpoint/quantized_tensor.h"

/* Whether `name` differs from that of a used weight of layer 0 only in the layer's number. */
static bool is_in_further_layer(const struct checkpoint *checkpoint, const bool *used, const char *name)
{
    const char *number = strchr(name, '.');
    while (number && !isdigit((unsigned char)number[1]))
        number = strchr(number + 1, '.');
    if (!number)
        return false;
    struct tensor_name first;
    snprintf(first.text, sizeof first.text, "%.*s.0%s", (int)(number - name), name,
             number + 1 + strspn(number + 1, "0123456789"));
    const struct tensor *twin = checkpoint_find(checkpoint, first.text);
    return twin && used[twin - checkpoint->tensors.items];
}

/* Whether `name` lies within a module whose weight is in use. An output head that runs counts as in use even
 * if it is tied. */
static bool is_in_running_module(const struct locator *locator, const struct ending *ending, const bool *used,
                                 const char *name)
{
    const struct checkpoint *checkpoint = locator->checkpoint;
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        struct tensor_name weight;
        snprintf(weight.text, sizeof weight.text, "%.*s.weight", (int)(dot - name), name);
        const struct tensor *tensor = checkpoint_find(checkpoint, weight.text);
        if ((tensor && used[tensor - checkpoint->tensors.items]) ||
            (ending->reads_output_head && locate_is_output_head(locator, weight.text)))
            return true;
    }
    return false;
}

/* Some tools save a bias of zeros for a module that has none. */
static bool is_empty_bias(const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    const char *leaf = strrchr(tensor->name, '.');
    if (!leaf || strcmp(leaf, ".bias") != 0 || tensor->dtype == DTYPE_AUTO || tensor->rank != 1 ||
        tensor->shape[0] > CONFIG_MAX_VOCABULARY)
        return false;
    struct range all = {0, (int32_t)tensor->shape[0]};
    void *values = memory_new((size_t)all.count, dtype_size(tensor->dtype));
    struct error ignored;
    bool empty = checkpoint_read(checkpoint, tensor, (struct range){0, 1}, all, values, &ignored);
    for (int32_t i = 0; empty && i < all.count; i++)
        empty = dtype_load(values, tensor->dtype, (size_t)i) == 0;
    free(values);
    return empty;
}

/* Whether a checkpoint of this kind may ordinarily have the unused tensor. */
static bool is_expected(const struct locator *locator, const struct ending *ending,
                        const struct tensor *tensor)
{
    for (const char *const *pattern = ending->other_heads; *pattern; pattern++)
        if (fnmatch(*pattern, tensor->name, 0) == 0)
            return true;
    return tensor->spare || quantized_scales_activations(tensor->name) ||
           locate_is_output_head(locator, tensor->name) || locate_family_ignores(locator, tensor->name);
}

bool spare_tensors_check(struct checkpoint *checkpoint, const struct locator *locator,
                         const struct ending *ending, const bool *used, struct error *error)
{
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        struct tensor *tensor = &checkpoint->tensors.items[i];
        tensor->passed_over = false;
        if (used[i] || is_expected(locator, ending, tensor))
            continue;
        if (is_in_further_layer(checkpoint, used, tensor->name))
            return FAIL(error, "tensor %s is unexpected: config.json describes fewer layers than were saved",
                        tensor->name);
        if (!is_in_running_module(locator, ending, used, tensor->name))
            tensor->passed_over = true;
        else if (!is_empty_bias(checkpoint, tensor))
            return FAIL(error,
                        "tensor %s is unexpected: it would change what its module computes, and config.json "
                        "describes no such bias, scale or quantization",
                        tensor->name);
    }
    return true;
}

void spare_tensors_report(const struct checkpoint *checkpoint)
{
    const char *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++)
        if (checkpoint->tensors.items[i].passed_over && count++ == 0)
            first = checkpoint->tensors.items[i].name;
    if (count == 1)
        log_warning("tensor %s is not used: the model has no place for it", first);
    else if (count > 1)
        log_warning("tensor %s and %zu more are not used: the model has no place for them", first, count - 1);
}
