/* Fills a slice's tensors: several threads read pieces of them, and the caller's thread uploads each. */
#include <stdlib.h>

#include "base/activity.h"
#include "shard/load/load.h"
#include "shard/load/pieces.h"
#include "shard/load/read_ahead.h"
#include "shard/load/shapes.h"

/* Enough reads in flight to keep an NVMe drive or a network file system busy. */
#define GPU_READERS 8
/* On a CPU the readers take their time from the cores that pack the weights. */
#define CPU_READERS 2
/* Pieces that may wait, or be uploaded, while every reader is busy. */
#define SPARE_STAGINGS 2

struct filler {
    const struct model *model; /* NULL if the pieces are only hashed */
    struct pieces pieces;
    struct staging *stagings; /* one for each place of the read-ahead */
    struct error *error;
};

/* The rows in `staging`, with zeros after each head if the weight has room for them. */
static const char *pad_heads(const struct piece *piece, enum weight_format format, struct staging *staging)
{
    const struct tensor_axis *columns = &piece->spec->columns;
    if (tensor_stored_columns(piece->spec, format) == columns->own.count)
        return staging->values;
    size_t bytes = columns->unit * dtype_size(staging->dtype);
    size_t padded = tensor_head_columns(piece->spec, format) * dtype_size(staging->dtype);
    size_t heads = (size_t)piece->rows.count * (columns->own.count / columns->unit);
    for (size_t head = 0; head < heads; head++) {
        memcpy(staging->spare + head * padded, staging->values + head * bytes, bytes);
        memset(staging->spare + head * padded + bytes, 0, padded - bytes);
    }
    return staging->spare;
}

static void upload(const struct filler *filler, const struct piece *piece, struct staging *staging,
                   const struct device_tensor *tensor)
{
    struct backend *backend = filler->model->backend;
    const struct tensor_spec *spec = piece->spec;
    struct range rows = {piece->rows_before, piece->rows.count};
    size_t width = (size_t)spec->columns.own.count;
    size_t count = rows.count * width;
    if (count == 0)
        return;
    if (piece->is_coded) {
        struct weight_codes codes = {staging->coded.codes, staging->coded.scales, staging->coded.zeros};
        backend->ops->weight_write_codes(backend, tensor->weight, rows, &codes);
        return;
    }
    if (spec->kind == TENSOR_MATRIX) {
        backend->ops->weight_write(backend, tensor->weight, rows,
                                   pad_heads(piece, filler->pieces.format, staging), staging->dtype);
        return;
    }
    float *values = (float *)staging->spare;
    dtype_convert(values, DTYPE_FLOAT32, staging->values, staging->dtype, count);
    for (size_t i = 0; spec->counts_from_one && i < count; i++)
        values[i] += 1;
    if (!spec->is_kept_transposed) {
        backend->ops->upload(backend, tensor->values + rows.first * width, values, count * sizeof *values);
        return;
    }
    float *line = (float *)staging->values;
    for (size_t column = 0; column < width; column++) {
        for (int32_t row = 0; row < rows.count; row++)
            line[row] = values[row * width + column];
        backend->ops->upload(backend, tensor->values + column * tensor_own_rows(spec) + rows.first, line,
                             rows.count * sizeof *line);
    }
}

static bool was_created_for(const struct device_tensor *tensor, const struct piece *piece,
                            const struct staging *staging)
{
    return (tensor->weight || tensor->values) &&
           tensor->arrangement == (piece->is_coded ? arrangement_hash(&staging->coded.order) : 0);
}

static bool read_piece(void *context, size_t index, int32_t place, struct error *error)
{
    const struct filler *filler = context;
    return pieces_read(&filler->pieces, &filler->pieces.list.items[index], &filler->stagings[place], error);
}

static bool take_piece(void *context, size_t index, int32_t place)
{
    const struct filler *filler = context;
    if (!filler->model)
        return true;
    const struct piece *piece = &filler->pieces.list.items[index];
    struct staging *staging = &filler->stagings[place];
    const struct device_tensor *tensor =
        &filler->model->tensors[tensor_id_of(filler->model->slice, piece->spec)];
    if (piece->is_first && !was_created_for(tensor, piece, staging))
        return FAIL(filler->error,
                    "tensor %s is stored in another way than the one that its weight was created for",
                    locate_name(&filler->pieces.locator, piece->spec, 0).text);
    upload(filler, piece, staging, tensor);
    activity_set_share_done((double)(index + 1) / (double)filler->pieces.list.count);
    return true;
}

static bool fill(struct filler *filler, const struct model_slice *slice, int32_t readers)
{
    pieces_cut(&filler->pieces, slice);
    struct read_ahead work = {.items = filler->pieces.list.count,
                              .readers = readers,
                              .places = readers + SPARE_STAGINGS,
                              .read = read_piece,
                              .take = take_piece,
                              .context = filler};
    filler->stagings = memory_new((size_t)work.places, sizeof *filler->stagings);
    bool ok = read_ahead_run(&work, filler->error);
    for (int32_t place = 0; place < work.places; place++)
        staging_free(&filler->stagings[place]);
    free(filler->stagings);
    pieces_free(&filler->pieces);
    return ok;
}

bool load_fill_weights(const struct model *model, const struct weight_source *source,
                       struct identity *identity, struct error *error)
{
    struct filler filler = {.model = model,
                            .pieces = {.locator = locator_create(source->checkpoint, model->slice->config),
                                       .identity = identity,
                                       .dummy_dtype = source->dummy_dtype,
                                       .format = source->format},
                            .error = error};
    return fill(&filler, model->slice, model->backend->host_memory ? CPU_READERS : GPU_READERS);
}

bool load_hash_only(const struct checkpoint *checkpoint, const struct model_slice *slice,
                    struct identity *identity, struct error *error)
{
    struct filler filler = {
        .pieces = {.locator = locator_create(checkpoint, slice->config), .identity = identity},
        .error = error};
    return fill(&filler, slice, CPU_READERS);
}
