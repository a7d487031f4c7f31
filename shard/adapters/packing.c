#include "shard/adapters/packing.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "shard/adapters/dora.h"
#include "shard/adapters/floats.h"

#define FLOAT16_LARGEST 65504.0F

struct writer {
    struct packed_adapter *packed;
    const struct adapter_files *files;
    const struct lora_site *site;
    const struct lora_part *part;
    struct adapted_module module;
    const struct tensor_part
        *saved;          /* which says whether the outputs are consecutive in the module's tensors */
    struct range inputs; /* this shard's, as are the outputs */
    struct range outputs;
    bool resizes; /* the module has another number of tokens than the base's */
    struct error *error;
};

static void note_written(struct packed_adapter *packed, size_t offset, size_t bytes)
{
    struct extent *last = packed->written.count ? &packed->written.items[packed->written.count - 1] : NULL;
    if (last && last->offset + last->bytes == offset)
        last->bytes += bytes;
    else
        ARRAY_PUSH(&packed->written, (struct extent){offset, bytes});
}

void packing_begin(struct packed_adapter *packed, const struct adapter_layout *layout)
{
    memset(packed->bytes, 0, layout->state_bytes);
    note_written(packed, 0, layout->state_bytes);
}

/* Frees `values`, which are NULL after a failure. */
static bool put(struct writer *writer, size_t offset, enum dtype dtype, const struct tensor *tensor,
                float *values, size_t count)
{
    if (!values)
        return false;
    float largest = dtype == DTYPE_FLOAT16 ? FLOAT16_LARGEST : FLT_MAX;
    size_t fitting = 0;
    while (fitting < count && fabsf(values[fitting]) <= largest)
        fitting++;
    if (fitting < count)
        error_format(writer->error, "tensor %s gives the value %g, which is not finite in %s", tensor->name,
                     values[fitting], dtype_name(dtype));
    dtype_convert(writer->packed->bytes + offset, dtype, values, DTYPE_FLOAT32, fitting);
    note_written(writer->packed, offset, count * dtype_size(dtype));
    free(values);
    return fitting == count;
}

static bool put_rows(struct writer *writer, size_t offset, const struct tensor *tensor, struct range rows,
                     struct range columns)
{
    enum dtype dtype = writer->site->dtype;
    int32_t at_once = adapter_rows_at_once(columns.count);
    for (int32_t done = 0; done < rows.count; done += at_once) {
        struct range some = {rows.first + done, MIN(at_once, rows.count - done)};
        if (!put(writer, offset + dtype_size(dtype) * done * columns.count, dtype, tensor,
                 adapter_read_floats(&writer->files->tensors, tensor, some, columns, writer->error),
                 (size_t)some.count * columns.count))
            return false;
    }
    return true;
}

/* The module's rows for as many outputs from number `done` on as are consecutive there. */
static struct range saved_outputs(const struct writer *writer, int32_t done)
{
    struct range rows = locate_rows(
        writer->saved, (struct range){writer->outputs.first + done, writer->outputs.count - done});
    return (struct range){writer->module.base.first_row + rows.first, rows.count};
}

static bool put_factors(struct writer *writer, float scale)
{
    float *factors = memory_new((size_t)writer->outputs.count, sizeof *factors);
    for (int32_t done = 0; done < writer->outputs.count; done += saved_outputs(writer, done).count) {
        if (!dora_factors(writer->files, &writer->module, scale, saved_outputs(writer, done), factors + done,
                          writer->error)) {
            free(factors);
            return false;
        }
    }
    return put(writer, writer->part->factors, DTYPE_FLOAT32, writer->module.magnitude, factors,
               (size_t)writer->outputs.count);
}

/* This shard's rows of B, or NULL after a failure. */
static float *read_b(const struct writer *writer, struct range ranks)
{
    float *b = memory_new((size_t)writer->outputs.count * ranks.count, sizeof *b);
    for (int32_t done = 0; done < writer->outputs.count; done += saved_outputs(writer, done).count) {
        struct range rows = saved_outputs(writer, done);
        float *some =
            adapter_read_floats(&writer->files->tensors, writer->module.b, rows, ranks, writer->error);
        if (!some) {
            free(b);
            return NULL;
        }
        memcpy(b + (size_t)done * ranks.count, some, sizeof *b * rows.count * ranks.count);
        free(some);
    }
    return b;
}

static bool put_low_rank(struct writer *writer, struct lora_state *state)
{
    const struct adapted_module *module = &writer->module;
    struct adapter_scaling scaling = adapter_config_scaling(&writer->files->config, module->path.text);
    struct range ranks = {0, scaling.rank};
    state->rank = scaling.rank;
    state->scale = (float)scaling.scale;
    state->has_factors = writer->files->config.dora;
    if (!put_rows(writer, writer->part->a, module->a, ranks, writer->inputs))
        return false;
    float *b = read_b(writer, ranks);
    return b &&
           put(writer, writer->part->b, writer->site->dtype, module->b,
               adapter_transpose(b, writer->outputs.count, ranks.count),
               (size_t)ranks.count * writer->outputs.count) &&
           (!state->has_factors || put_factors(writer, state->scale));
}

/* Whether the saved matrix is the base's own, perhaps rounded: PEFT saves such a copy beside an adapted
 * embedding or head. Every shard compares the whole matrix, so all decide alike. */
static bool is_copy_of_base(const struct writer *writer)
{
    const struct adapted_module *module = &writer->module;
    int32_t rows = (int32_t)module->whole->shape[0];
    struct range columns = {0, (int32_t)module->whole->shape[1]};
    int32_t at_once = adapter_rows_at_once(columns.count);
    bool same = module->base.tensor && !writer->resizes;
    for (int32_t done = 0; same && done < rows; done += at_once) {
        struct range some = {done, MIN(at_once, rows - done)};
        float *saved =
            adapter_read_floats(&writer->files->tensors, module->whole, some, columns, writer->error);
        float *base = adapter_read_floats(writer->files->base.checkpoint, module->base.tensor, some, columns,
                                          writer->error);
        same = saved && base;
        for (size_t i = 0; same && i < (size_t)some.count * columns.count; i++) {
            float rounded;
            dtype_store(&rounded, module->whole->dtype, 0, base[i]);
            same = saved[i] == dtype_load(&rounded, module->whole->dtype, 0);
        }
        free(saved);
        free(base);
    }
    return same;
}

static bool put_whole(struct writer *writer, struct lora_state *state)
{
    const struct adapted_module *module = &writer->module;
    if (is_copy_of_base(writer))
        return true;
    if (!writer->part->whole)
        return FAIL(
            writer->error,
            "tensor %s replaces a whole matrix, for which the slots have no room; start the server with "
            "--lora-saved-modules",
            module->whole->name);
    state->has_whole = true;
    bool transposed = module->base.transposed;
    return put_rows(writer, writer->part->whole, module->whole, transposed ? writer->inputs : writer->outputs,
                    transposed ? writer->outputs : writer->inputs);
}

/* The step adds the base's bias afterwards, so a saved one is kept as its difference from that. */
static bool put_classifier(struct writer *writer, const struct adapter_target *target, bool is_placeholder,
                           struct lora_state *state)
{
    const struct adapter_files *files = writer->files;
    struct adapted_module *module = &writer->module;
    if (is_placeholder)
        module->base.tensor = NULL;
    if (is_placeholder && !module->whole)
        return FAIL(writer->error, "neither the base model nor the adapter has %s.weight", module->path.text);
    state->has_shifts = module->bias;
    if (!module->bias)
        return true;
    struct range row = {0, 1};
    const struct tensor *base = is_placeholder ? NULL : adapter_find_base_bias(files, target);
    float *added =
        base ? adapter_read_floats(files->base.checkpoint, base, row, writer->outputs, writer->error) : NULL;
    float *shifts = base && !added ? NULL
                                   : adapter_read_floats(&files->tensors, module->bias, row, writer->outputs,
                                                         writer->error);
    for (int32_t i = 0; added && shifts && i < writer->outputs.count; i++)
        shifts[i] -= added[i];
    free(added);
    return put(writer, writer->part->shifts, DTYPE_FLOAT32, module->bias, shifts,
               (size_t)writer->outputs.count);
}

bool packing_add_target(struct packed_adapter *packed, const struct adapter_files *files,
                        const struct model *model, const struct adapter_target *target, struct error *error)
{
    bool is_placeholder = model->tensors[tensor_id_of(model->slice, target->spec)].is_placeholder;
    for (int part = 0; part < target->site.part_count; part++) {
        struct writer writer = {
            .packed = packed,
            .files = files,
            .site = &target->site,
            .part = &target->site.parts[part],
            .module = adapter_find_module(files, target, part),
            .saved = &target->spec->parts[part],
            .inputs = target->inputs.own,
            .outputs = target->outputs[part].own,
            .resizes = locate_is_resized(&files->base, target->spec),
            .error = error,
        };
        struct lora_state *state = (struct lora_state *)(packed->bytes + writer.part->state);
        if ((target_is_classifier(target) && !put_classifier(&writer, target, is_placeholder, state)) ||
            (writer.module.whole && !put_whole(&writer, state)) ||
            (writer.module.a && !put_low_rank(&writer, state)))
            return false;
    }
    return true;
}
