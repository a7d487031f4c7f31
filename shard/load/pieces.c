#include "shard/load/pieces.h"

#include <math.h>
#include <stdlib.h>

/* A piece of floats is about this large as float32, so that a CPU's cache can hold it. */
#define FLOAT_PIECE_BYTES (2 * MIB)
/* About how many codes a piece has. GPTQ and AWQ need many outputs at a time for reads of any length. */
#define PIECE_CODES (8 << 20)
/* Dummy rows are windows into a table of random values, and start at one of this many places. */
#define DUMMY_STARTS (1 << 20)

int32_t pieces_head_columns(const struct model_config *config, const struct parameter *parameter,
                            enum weight_format format)
{
    bool grouped = parameter->kind == PARAMETER_MATRIX && (format == WEIGHT_INT8 || format == WEIGHT_INT4);
    return grouped ? ROUND_UP(config->head_size, QUANTIZE_GROUP) : config->head_size;
}

int32_t pieces_stored_columns(const struct model_config *config, const struct partition *partition,
                              const struct parameter *parameter, enum weight_format format)
{
    if (parameter->columns == AXIS_QUERIES)
        return partition->heads.queries.count * pieces_head_columns(config, parameter, format);
    return axis_slice(config, partition, parameter->columns).count;
}

static struct range slice(const struct pieces *pieces, enum axis axis)
{
    return axis_slice(pieces->locator.config, pieces->partition, axis);
}

static bool is_resized(const struct pieces *pieces, const struct parameter *parameter)
{
    return parameter->parts[0].rows == AXIS_VOCABULARY && pieces->locator.config->stored_vocabulary_size;
}

static bool keeps_codes(const struct pieces *pieces, const struct parameter *parameter)
{
    return !is_resized(pieces, parameter) && pieces->locator.checkpoint &&
           parameter->kind < PARAMETER_FLOAT_MATRIX &&
           locate(&pieces->locator, parameter, 0).tensor->quantized &&
           locate_parts_alike(&pieces->locator, parameter);
}

static void cut_parameter(struct pieces *pieces, const struct parameter *parameter, enum weight_format format)
{
    int32_t width =
        MAX(pieces_stored_columns(pieces->locator.config, pieces->partition, parameter, format), 1);
    struct piece piece = {
        .parameter = parameter, .is_first = true, .is_coded = keeps_codes(pieces, parameter)};
    int32_t at_once = piece.is_coded ? ROUND_UP(DIVIDE_UP(PIECE_CODES, width), 8)
                                     : (int32_t)MAX(FLOAT_PIECE_BYTES / (width * sizeof(float)), (size_t)1);
    if (!piece.is_coded)
        pieces->staging_bytes = MAX(pieces->staging_bytes, sizeof(float) * at_once * width);
    for (piece.part = 0; piece.part < parameter_part_count(parameter); piece.part++) {
        struct range rows = slice(pieces, parameter->parts[piece.part].rows);
        for (int32_t done = 0; done < rows.count || piece.is_first; done += at_once) {
            piece.rows = (struct range){rows.first + done, MIN(at_once, rows.count - done)};
            ARRAY_PUSH(&pieces->list, piece);
            piece.rows_before += piece.rows.count;
            piece.is_first = false;
        }
    }
}

static void make_dummy_values(struct pieces *pieces, const parameter_list *parameters)
{
    size_t widest = 0;
    for (size_t i = 0; i < parameters->count; i++) {
        struct range columns = slice(pieces, parameters->items[i].columns);
        widest = MAX(widest, (size_t)columns.first + columns.count);
    }
    /* Uniform, with the variance that keeps a product's outputs the size of its inputs. */
    float bound = sqrtf(3.0F / (float)pieces->locator.config->hidden_size);
    pieces->dummy_values = memory_new(DUMMY_STARTS + widest, dtype_size(pieces->dummy_dtype));
    for (size_t i = 0; i < DUMMY_STARTS + widest; i++)
        dtype_store(pieces->dummy_values, pieces->dummy_dtype, i,
                    ((float)(random_at(0, i) >> 40) * 0x1p-23F - 1) * bound);
}

void pieces_cut(struct pieces *pieces, const parameter_list *parameters, enum weight_format format)
{
    for (size_t i = 0; i < parameters->count; i++)
        cut_parameter(pieces, &parameters->items[i], format);
    if (!pieces->locator.checkpoint)
        make_dummy_values(pieces, parameters);
}

void pieces_free(struct pieces *pieces)
{
    free(pieces->list.items);
    free(pieces->dummy_values);
}

static void invent(const struct pieces *pieces, const struct piece *piece, struct staging *staging)
{
    const struct parameter *parameter = piece->parameter;
    struct range columns = slice(pieces, parameter->columns);
    size_t size = dtype_size(pieces->dummy_dtype);
    uint64_t key = random_at(random_at(parameter->parts[piece->part].module, (uint64_t)parameter->layer),
                             (uint64_t)parameter->expert);
    staging->dtype = pieces->dummy_dtype;
    for (int32_t row = 0; row < piece->rows.count; row++) {
        size_t start = random_at(key, (uint64_t)piece->rows.first + row) % DUMMY_STARTS;
        memcpy(staging->values + row * size * columns.count,
               pieces->dummy_values + (start + columns.first) * size, columns.count * size);
    }
    for (int32_t row = 0; parameter->kind == PARAMETER_NORM_SCALE && row < piece->rows.count; row++)
        dtype_store(staging->values, staging->dtype, (size_t)row, !pieces->locator.config->norms_from_one);
}

static void transpose(char *out, const char *in, size_t out_rows, size_t out_columns, size_t size)
{
    for (size_t row = 0; row < out_rows; row++)
        for (size_t column = 0; column < out_columns; column++)
            memcpy(out + (row * out_columns + column) * size, in + (column * out_rows + row) * size, size);
}

static bool read_floats(const struct piece_source *source, bool transposed, struct staging *staging,
                        struct error *error)
{
    struct range rows = source->rows;
    struct range columns = source->columns;
    staging->dtype = source->tensor->dtype;
    if (rows.count == 0 || columns.count == 0)
        return true;
    if (!checkpoint_read(source->checkpoint, source->tensor, transposed ? columns : rows,
                         transposed ? rows : columns, transposed ? staging->spare : staging->values, error))
        return false;
    size_t size = dtype_size(staging->dtype);
    size_t width = columns.count * size;
    if (transposed)
        transpose(staging->values, staging->spare, (size_t)rows.count, (size_t)columns.count, size);
    identity_add(source->holding, fingerprint_key(source->tensor),
                 (struct byte_block){staging->values, width, rows, columns.first * size, width});
    return true;
}

bool pieces_read(const struct pieces *pieces, const struct piece *piece, struct staging *staging,
                 struct error *error)
{
    coded_rows_free(&staging->coded);
    if (!piece->is_coded && !staging->values) {
        staging->values = memory_new(pieces->staging_bytes, 1);
        staging->spare = memory_new(pieces->staging_bytes, 1);
    }
    if (!pieces->locator.checkpoint) {
        invent(pieces, piece, staging);
        return true;
    }
    const struct parameter *parameter = piece->parameter;
    struct location location = locate(&pieces->locator, parameter, piece->part);
    struct piece_source source = {
        .checkpoint = pieces->locator.checkpoint,
        .tensor = location.tensor,
        .rows = {location.first_row + piece->rows.first, piece->rows.count},
        .columns = slice(pieces, parameter->columns),
        .opens_parameter = piece->is_first,
        .holding = {pieces->identity, pieces->locator.config, parameter, piece->part, location.first_row}};
    if (is_resized(pieces, parameter)) {
        /* The tokens that an adapter has added get zeros here, and their values from its slot. */
        int32_t stored = pieces->locator.config->stored_vocabulary_size - source.rows.first;
        source.rows.count = MAX(MIN(source.rows.count, stored), 0);
        memset(staging->values, 0, pieces->staging_bytes);
    }
    /* A vector is stored as one row. */
    return piece->is_coded
               ? coded_rows_read(&source, &staging->coded, error)
               : read_floats(&source, location.transposed || parameter->columns == AXIS_NONE, staging, error);
}

void staging_free(struct staging *staging)
{
    free(staging->values);
    free(staging->spare);
    coded_rows_free(&staging->coded);
}
