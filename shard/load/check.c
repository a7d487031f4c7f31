#include "shard/load/check.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "shard/load/spare_tensors.h"

bool load_open(struct checkpoint *checkpoint, const char *folder, const struct model_config *config,
               struct error *error)
{
    if (!checkpoint_open(checkpoint, folder, error))
        return false;
    struct ending ending = ending_of(config);
    for (const struct head_layer_spec *layer = ending.layers; layer < ending.layers + ending.layer_count;
         layer++) {
        if (layer->source == HEAD_DENSE_MODULE &&
            !checkpoint_add_folder(checkpoint, folder, layer->shape.folder, error)) {
            error_prefix(error, "the Dense module %s", layer->shape.folder);
            return false;
        }
    }
    return true;
}

static void write_shape(struct buffer *out, const int64_t *shape, int32_t rank)
{
    buffer_append_byte(out, '[');
    for (int32_t i = 0; i < rank; i++)
        buffer_printf(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    buffer_append_byte(out, ']');
}

bool load_check_tensor(const struct tensor *tensor, const int64_t *wanted, int32_t rank, const char *source,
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

struct checker {
    struct checkpoint *checkpoint;
    struct locator locator;
    bool *used; /* [the checkpoint's tensors] */
    struct checkpoint_types *types;
    struct error *error;
};

static bool fail_on_missing(const struct checker *checker, const struct tensor_spec *spec, int part)
{
    struct tensor_name name = locate_name(&checker->locator, spec, part);
    if (spec->owner == OWNER_TASK_HEAD)
        return FAIL(checker->error,
                    "tensor %s is missing from the checkpoint, so it has no head for this task", name.text);
    if (spec->owner == OWNER_TOWER)
        return FAIL(checker->error,
                    "tensor %s is missing from the checkpoint; the weights and config.json do not match; "
                    "--language-model-only serves text without the vision tower",
                    name.text);
    if (spec->stacked)
        return FAIL(checker->error,
                    "tensor %s is missing from the checkpoint, as is %s for all experts; the weights and "
                    "config.json do not match",
                    name.text, locate_stacked_name(&checker->locator, spec).text);
    return FAIL(checker->error,
                "tensor %s is missing from the checkpoint; the weights and config.json do not match",
                name.text);
}

/* Reshapes a convolution's weights into a matrix, unless an earlier check of this checkpoint has done so. */
static bool flatten(const struct checker *checker, const struct tensor_spec *spec, int32_t rows,
                    struct tensor *tensor)
{
    int64_t shape[1 + TENSOR_MAX_FLATTENED] = {rows};
    int32_t rank = 1;
    for (; rank <= TENSOR_MAX_FLATTENED && spec->flattened[rank - 1]; rank++)
        shape[rank] = spec->flattened[rank - 1];
    if (tensor->is_flattened)
        return true;
    if (!load_check_tensor(tensor, shape, rank, "config.json implies", checker->error))
        return false;
    tensor->is_flattened = true;
    tensor->rank = 2;
    tensor->shape[1] = spec->columns.size;
    return true;
}

/* Also marks the tensor as used. */
static bool check_saved(const struct checker *checker, const struct tensor_spec *spec,
                        struct location location)
{
    size_t index = (size_t)(location.tensor - checker->checkpoint->tensors.items);
    struct tensor *tensor = &checker->checkpoint->tensors.items[index];
    checker->used[index] = true;
    if (tensor->quantized && (location.transposed || spec->is_embedding))
        return FAIL(checker->error,
                    "tensor %s is quantized, which is not supported for an embedding or a Conv1D layer",
                    tensor->name);
    if (spec->flattened[0] && !flatten(checker, spec, location.tensor_rows, tensor))
        return false;
    if (tensor->rank == 0 && tensor_is_vector(spec) && location.tensor_rows == 1)
        tensor->shape[tensor->rank++] = 1;

    int64_t rows = locate_is_resized(&checker->locator, spec)
                       ? checker->locator.config->stored_vocabulary_size
                       : location.tensor_rows;
    int64_t wanted[3];
    int32_t rank = 0;
    if (location.stacked)
        wanted[rank++] = spec->experts;
    wanted[rank++] = location.transposed ? spec->columns.size : rows;
    if (!tensor_is_vector(spec))
        wanted[rank++] = location.transposed ? rows : spec->columns.size;
    struct tensor as_floats;
    if (spec->index_limit) {
        if (strcmp(tensor->stored_type, "I64") != 0 && strcmp(tensor->stored_type, "I32") != 0)
            return FAIL(checker->error, "tensor %s has dtype %s; supported: I32, I64", tensor->name,
                        tensor->stored_type);
        as_floats = *tensor;
        as_floats.dtype = DTYPE_FLOAT32;
        tensor = &as_floats;
    }
    return load_check_tensor(tensor, wanted, rank,
                             spec->owner == OWNER_TASK_HEAD ? "its config implies" : "config.json implies",
                             checker->error);
}

static bool check_spec(const struct checker *checker, const struct tensor_spec *spec)
{
    struct checkpoint_types *types = checker->types;
    for (int part = 0; part < tensor_part_count(spec); part++) {
        struct location location = locate(&checker->locator, spec, part);
        const struct tensor *tensor = location.tensor;
        if (!tensor)
            return fail_on_missing(checker, spec, part);
        if (!check_saved(checker, spec, location))
            return false;
        /* Such as the rates among the rows of Mamba's quantized in_proj. */
        types->has_others = types->has_others || (tensor->quantized && !tensor_may_be_quantized(spec));
        /* A router saved in float32 is no reason to double the size of every expert. */
        if (tensor_may_be_quantized(spec) && !tensor->quantized)
            types->matrices = types->matrices == DTYPE_AUTO || types->matrices == tensor->dtype
                                  ? tensor->dtype
                                  : DTYPE_FLOAT32;
    }
    return true;
}

static bool check_slice(const struct checker *checker, const struct model_slice *whole)
{
    const struct locator *locator = &checker->locator;
    FOR_EACH_TENSOR (spec, whole) {
        if (locate_content(locator, whole, spec) != CONTENT_SAVED)
            continue;
        if (!check_spec(checker, spec)) {
            if (spec->folder)
                error_prefix(checker->error, "the Dense module %s", spec->folder);
            return false;
        }
        checker->types->has_others =
            checker->types->has_others || spec->folder || !locate_parts_alike(locator, spec);
    }
    /* The saved head is compared with the embedding later, so it must have the same shape. */
    const struct tensor *pair[2];
    if (!locate_tied_pair(locator, pair))
        return true;
    struct tensor_spec head = whole->tensors.items[whole->embedding.tokens];
    head.is_embedding = false;
    return check_saved(checker, &head,
                       (struct location){.tensor = pair[1], .tensor_rows = head.parts[0].rows.size});
}

bool load_check(struct checkpoint *checkpoint, const struct model_config *config,
                struct checkpoint_types *types, struct error *error)
{
    struct model_slice *whole = model_slice_whole(config);
    struct checker checker = {checkpoint, locator_create(checkpoint, config),
                              memory_new(checkpoint->tensors.count, sizeof(bool)), types, error};
    *types = (struct checkpoint_types){.matrices = DTYPE_AUTO};
    /* The checkpoint of such a drafter may hold all of its target too. */
    bool ok = check_slice(&checker, whole) &&
              (drafter_reads_features(&config->drafter) ||
               spare_tensors_check(checkpoint, &checker.locator, &whole->ending.spec, checker.used, error));
    free(checker.used);
    model_slice_free(whole);
    return ok;
}
