#include "shard/load/pieces.h"

#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/hash.h"
#include "shard/load/shapes.h"

/* A piece of floats is about this large as float32, so that a CPU's cache can hold it. */
#define FLOAT_PIECE_BYTES (2 * MIB)
/* About how many codes a piece has. GPTQ and AWQ need many outputs at a time for reads of any length. */
#define PIECE_CODES (8 << 20)
/* A piece of a transposed expert takes one read for each of its columns, so it has at least this many rows.
 */
#define TRANSPOSED_PIECE_ROWS 1024
/* Dummy rows are windows into a table of random values, and start at one of this many places. */
#define DUMMY_STARTS (1 << 20)

static int32_t rows_at_once(const struct pieces *pieces, const struct piece *piece, int32_t width)
{
    if (piece->is_coded)
        return ROUND_UP(DIVIDE_UP(PIECE_CODES, width), 8);
    int32_t rows = (int32_t)MAX(FLOAT_PIECE_BYTES / (width * sizeof(float)), (size_t)1);
    bool is_transposed = piece->content == CONTENT_SAVED && piece->spec->stacked &&
                         locate(&pieces->locator, piece->spec, 0).transposed;
    return is_transposed ? MAX(rows, MIN(TRANSPOSED_PIECE_ROWS, piece->spec->parts[0].rows.own.count)) : rows;
}

static void cut_tensor(struct pieces *pieces, const struct tensor_spec *spec, enum tensor_content content)
{
    int32_t width = MAX(tensor_stored_columns(spec, pieces->format), 1);
    struct piece piece = {spec, content, .is_first = true,
                          .is_coded = locate_keeps_codes(&pieces->locator, spec)};
    int32_t at_once = rows_at_once(pieces, &piece, width);
    if (!piece.is_coded)
        pieces->staging_bytes = MAX(pieces->staging_bytes, sizeof(float) * at_once * width);
    for (piece.part = 0; piece.part < tensor_part_count(spec); piece.part++) {
        struct range rows = spec->parts[piece.part].rows.own;
        for (int32_t done = 0; done < rows.count || piece.is_first; done += piece.rows.count) {
            piece.rows = (struct range){rows.first + done, MIN(at_once, rows.count - done)};
            piece.rows.count = locate_rows(&spec->parts[piece.part], piece.rows).count;
            ARRAY_PUSH(&pieces->list, piece);
            piece.rows_before += piece.rows.count;
            piece.is_first = false;
        }
    }
}

static void make_dummy_values(struct pieces *pieces, const struct model_slice *slice)
{
    size_t widest = 0;
    FOR_EACH_TENSOR (spec, slice)
        widest = MAX(widest, (size_t)spec->columns.size);
    /* Uniform, with the variance that keeps a product's outputs the size of its inputs. */
    float bound = sqrtf(3.0F / (float)pieces->locator.config->stack.hidden_size);
    pieces->dummy_values = memory_new(DUMMY_STARTS + widest, dtype_size(pieces->dummy_dtype));
    for (size_t i = 0; i < DUMMY_STARTS + widest; i++)
        dtype_store(pieces->dummy_values, pieces->dummy_dtype, i,
                    ((float)(random_at(0, i) >> 40) * 0x1p-23F - 1) * bound);
}

void pieces_cut(struct pieces *pieces, const struct model_slice *slice)
{
    FOR_EACH_TENSOR (spec, slice) {
        enum tensor_content content = locate_content(&pieces->locator, slice, spec);
        if (content != CONTENT_NONE)
            cut_tensor(pieces, spec, content);
    }
    if (!pieces->locator.checkpoint)
        make_dummy_values(pieces, slice);
}

void pieces_free(struct pieces *pieces)
{
    free(pieces->list.items);
    free(pieces->dummy_values);
}

static void invent(const struct pieces *pieces, const struct piece *piece, struct staging *staging)
{
    const struct tensor_spec *spec = piece->spec;
    struct range columns = spec->columns.own;
    size_t size = dtype_size(pieces->dummy_dtype);
    struct tensor_name name = locate_name(&pieces->locator, spec, piece->part);
    uint64_t key = hash_bytes((uint64_t)piece->part + spec->parts[piece->part].saved.first, name.text,
                              strlen(name.text));
    staging->dtype = pieces->dummy_dtype;
    for (int32_t row = 0; row < piece->rows.count; row++) {
        size_t start = random_at(key, (uint64_t)piece->rows.first + row) % DUMMY_STARTS;
        memcpy(staging->values + row * size * columns.count,
               pieces->dummy_values + (start + columns.first) * size, columns.count * size);
    }
    for (int32_t row = 0; spec->kind == TENSOR_NORM_SCALE && row < piece->rows.count; row++)
        dtype_store(staging->values, staging->dtype, (size_t)row, !spec->counts_from_one);
    if (!spec->index_limit)
        return;
    staging->dtype = DTYPE_FLOAT32;
    for (uint64_t i = 0; i < (uint64_t)piece->rows.count * columns.count; i++)
        ((float *)staging->values)[i] =
            (float)((random_at(key, piece->rows.first + i / columns.count) + i % columns.count) %
                    spec->index_limit);
}

static void write_identity(const struct piece *piece, struct staging *staging)
{
    struct range columns = piece->spec->columns.own;
    float *values = (float *)staging->values;
    staging->dtype = DTYPE_FLOAT32;
    for (int32_t row = 0; row < piece->rows.count; row++)
        for (int32_t column = 0; column < columns.count; column++)
            *values++ =
                (float)(tensor_is_vector(piece->spec) || piece->rows.first + row == columns.first + column);
}

/* In tiles that stay in the cache. With a constant `size`, each copy is one move. */
static inline void transpose_elements(char *out, const char *in, size_t out_rows, size_t out_columns,
                                      size_t size)
{
    enum {
        TILE = 32
    };
    for (size_t first = 0; first < out_columns; first += TILE)
        for (size_t row = 0; row < out_rows; row++)
            for (size_t column = first; column < MIN(first + TILE, out_columns); column++)
                memcpy(out + (row * out_columns + column) * size, in + (column * out_rows + row) * size,
                       size);
}

static bool read_transposed(const struct piece_source *source, struct location location,
                            struct staging *staging, struct error *error)
{
    struct range rows = source->rows;
    struct range columns = source->columns;
    if (location.stacked) {
        /* The file's rows run through each expert's inputs in turn. */
        columns.first += rows.first / location.tensor_rows * source->holding.spec->columns.size;
        rows.first %= location.tensor_rows;
    }
    struct range saved_rows = columns;
    struct range saved_columns = rows;
    if (!checkpoint_read(source->checkpoint, source->tensor, saved_rows, saved_columns, staging->spare,
                         error))
        return false;
    if (dtype_size(staging->dtype) == sizeof(float))
        transpose_elements(staging->values, staging->spare, (size_t)rows.count, (size_t)columns.count,
                           sizeof(float));
    else
        transpose_elements(staging->values, staging->spare, (size_t)rows.count, (size_t)columns.count,
                           sizeof(uint16_t));
    return true;
}

static bool read_floats(const struct piece_source *source, struct location location, struct staging *staging,
                        struct error *error)
{
    struct range rows = source->rows;
    struct range columns = source->columns;
    staging->dtype = source->tensor->dtype;
    if (rows.count == 0 || columns.count == 0)
        return true;
    /* A vector is stored as one row. */
    if (location.transposed || tensor_is_vector(source->holding.spec)
            ? !read_transposed(source, location, staging, error)
            : !checkpoint_read(source->checkpoint, source->tensor, rows, columns, staging->values, error))
        return false;
    size_t size = dtype_size(staging->dtype);
    size_t width = columns.count * size;
    identity_add(source->holding, fingerprint_key(source->tensor),
                 (struct byte_block){staging->values, width, rows, columns.first * size, width});
    return true;
}

static bool read_indexes(const struct piece_source *source, struct staging *staging, struct error *error)
{
    const struct tensor *tensor = source->tensor;
    int32_t limit = source->holding.spec->index_limit;
    size_t count = (size_t)source->rows.count * source->columns.count;
    void *saved = memory_new(count, (size_t)tensor->element_bytes);
    bool is_one_row = tensor_is_vector(source->holding.spec);
    bool ok = checkpoint_read(source->checkpoint, tensor, is_one_row ? source->columns : source->rows,
                              is_one_row ? source->rows : source->columns, saved, error);
    for (size_t i = 0; ok && i < count; i++) {
        int64_t index = tensor->element_bytes == 8 ? ((int64_t *)saved)[i] : ((int32_t *)saved)[i];
        ((float *)staging->values)[i] = (float)index;
        ok = (index >= 0 && index < limit) ||
             FAIL(error, "tensor %s has the value %" PRId64 "; config.json allows 0 to %d", tensor->name,
                  index, limit - 1);
    }
    free(saved);
    staging->dtype = DTYPE_FLOAT32;
    size_t width = source->columns.count * sizeof(float);
    identity_add(source->holding, fingerprint_key(tensor),
                 (struct byte_block){staging->values, width, source->rows, 0, width});
    return ok;
}

bool pieces_read(const struct pieces *pieces, const struct piece *piece, struct staging *staging,
                 struct error *error)
{
    coded_rows_free(&staging->coded);
    if (!piece->is_coded && !staging->values) {
        staging->values = memory_new(pieces->staging_bytes, 1);
        staging->spare = memory_new(pieces->staging_bytes, 1);
    }
    if (piece->content == CONTENT_RANDOM)
        invent(pieces, piece, staging);
    if (piece->content == CONTENT_IDENTITY)
        write_identity(piece, staging);
    if (piece->content != CONTENT_SAVED)
        return true;
    const struct tensor_spec *spec = piece->spec;
    struct location location = locate(&pieces->locator, spec, piece->part);
    struct piece_source source = {
        .checkpoint = pieces->locator.checkpoint,
        .tensor = location.tensor,
        .rows = {location.first_row + locate_rows(&spec->parts[piece->part], piece->rows).first,
                 piece->rows.count},
        .columns = spec->columns.own,
        .is_first = piece->is_first,
        .holding = {pieces->identity, spec, piece->part, location.first_row}};
    if (locate_is_resized(&pieces->locator, spec)) {
        /* The tokens that an adapter has added get zeros here, and their values from its slot. */
        int32_t stored = pieces->locator.config->stored_vocabulary_size - source.rows.first;
        source.rows.count = MAX(MIN(source.rows.count, stored), 0);
        memset(staging->values, 0, pieces->staging_bytes);
    }
    if (spec->index_limit)
        return read_indexes(&source, staging, error);
    return piece->is_coded ? coded_rows_read(&source, &staging->coded, error)
                           : read_floats(&source, location, staging, error);
}

/* A reading thread allocated the block, and glibc would keep its pages in that thread's arena, where even
 * `malloc_trim` leaves them. */
static void free_with_pages(void *block)
{
    size_t page = (size_t)getpagesize();
    size_t bytes = malloc_usable_size(block);
    size_t lead = (page - (uintptr_t)block % page) % page;
    if (bytes > lead)
        madvise((char *)block + lead, (bytes - lead) / page * page, MADV_DONTNEED);
    free(block);
}

void staging_free(struct staging *staging)
{
    free_with_pages(staging->values);
    free_with_pages(staging->spare);
    coded_rows_free(&staging->coded);
}
