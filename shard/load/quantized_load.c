/* A back end needs each scale to cover whole groups of QUANTIZE_GROUP neighbouring inputs, or in NVFP4 half
 * of one. A shard's columns may not meet that, because of act-order or because of where its slice begins.
 * They are then stored sorted by scale, with padding between, and the back end reorders the inputs to match.
 */
#include "shard/load/quantized_load.h"

#include <stdlib.h>

#include "base/hash.h"
#include "checkpoint/fingerprint.h"

static struct arrangement arrange(const int32_t *groups, int32_t columns,
                                  const struct quantized_tensor *tensor)
{
    struct arrangement order = {.format = tensor->format};
    int32_t group_count = tensor->groups;
    int32_t fixed_span = quantize_byte_scale_span(tensor->format);
    /* Each group's size, later its next free place. */
    int32_t *next = memory_new((size_t)group_count, sizeof *next);
    for (int32_t i = 0; i < columns; i++)
        next[groups[i]]++;
    for (int32_t group = 0; group < group_count; group++) {
        int32_t size = next[group];
        if (size == 0)
            continue;
        next[group] = ROUND_UP(order.places, fixed_span ? fixed_span : QUANTIZE_GROUP);
        order.span = quantized_common_size(order.span, next[group]);
        order.places = next[group] + size;
    }
    order.span = fixed_span ? fixed_span : order.span ? order.span : quantize_whole_row(order.places);
    size_t padded = (size_t)ROUND_UP(order.places, QUANTIZE_GROUP);
    order.sources = memory_new(padded, sizeof *order.sources);
    order.span_groups = memory_new(DIVIDE_UP(padded, (size_t)order.span), sizeof *order.span_groups);
    memset(order.sources, -1, padded * sizeof *order.sources);
    for (int32_t i = 0; i < columns; i++) {
        int32_t place = next[groups[i]]++;
        order.sources[place] = i;
        order.span_groups[place / order.span] = groups[i];
        order.reordered |= place != i;
    }
    order.places = order.reordered ? (int32_t)padded : order.places;
    free(next);
    return order;
}

bool arrangement_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range columns,
                      struct arrangement *order, struct error *error)
{
    int32_t *groups = memory_new((size_t)columns.count, sizeof *groups);
    bool ok = quantized_read_groups(checkpoint, tensor->quantized, columns, groups, error);
    if (ok)
        *order = arrange(groups, columns.count, tensor->quantized);
    free(groups);
    return ok;
}

void arrangement_free(struct arrangement *order)
{
    free(order->sources);
    free(order->span_groups);
}

uint64_t arrangement_hash(const struct arrangement *order)
{
    uint64_t of_sizes = random_at(random_at(order->format, (uint64_t)order->places), (uint64_t)order->span);
    size_t reordered_bytes = order->reordered ? order->places * sizeof *order->sources : 0;
    return hash_bytes(of_sizes, order->sources, reordered_bytes) | 1;
}

/* `row` is zeroed. The slice's first column is at `skipped` in `read`. */
static void place_codes(enum weight_format format, const struct arrangement *order, const uint8_t *read,
                        int32_t skipped, uint8_t *row)
{
    if (!order->reordered && skipped == 0) {
        memcpy(row, read, (size_t)DIVIDE_UP(order->places, quantize_codes_per_byte(format)));
        return;
    }
    for (int32_t place = 0; place < order->places; place++) {
        int32_t source = order->sources[place];
        uint8_t code = source < 0 ? 0 : quantize_code_at(format, read, (size_t)skipped + source);
        if (quantize_codes_per_byte(format) == 2)
            row[place / 2] |= (uint8_t)(code << (place % 2 * 4));
        else
            row[place] = code;
    }
}

/* The parts of a quantized matrix, which are hashed separately. */
enum role {
    ROLE_CODES,
    ROLE_SCALES,
    ROLE_ZEROS,
    ROLE_GROUPS,
};

static uint64_t key_of(const struct piece_source *source, enum role role)
{
    return random_at(fingerprint_key(source->tensor), role);
}

static bool read_arrangement(const struct piece_source *source, struct coded_rows *out, struct error *error)
{
    const struct quantized_tensor *tensor = source->tensor->quantized;
    struct range columns = source->columns;
    int32_t *groups = memory_new((size_t)columns.count, sizeof *groups);
    bool ok = quantized_read_groups(source->checkpoint, tensor, columns, groups, error);
    if (ok)
        out->order = arrange(groups, columns.count, tensor);
    if (ok && source->is_first)
        identity_add_columns(source->holding, key_of(source, ROLE_GROUPS), groups,
                             columns.first * sizeof *groups, columns.count * sizeof *groups);
    free(groups);
    return ok;
}

/* Clears the codes that share a byte with the slice's first or last, which are another shard's to hash. */
static void hash_codes(const struct piece_source *source, struct range cover, uint8_t *codes)
{
    enum weight_format format = source->tensor->quantized->format;
    int32_t per_byte = quantize_codes_per_byte(format);
    int32_t first = source->columns.first - cover.first;
    int32_t end = first + source->columns.count;
    size_t stride = quantize_row_bytes(format, cover.count);
    for (size_t row = 0; row < (size_t)source->rows.count; row++) {
        if (first % per_byte != 0)
            codes[row * stride + first / 2] &= 0xf0;
        if (end % per_byte != 0)
            codes[row * stride + end / 2] &= 0x0f;
    }
    identity_add(source->holding, key_of(source, ROLE_CODES),
                 (struct byte_block){codes + first / per_byte, stride, source->rows,
                                     (size_t)(source->columns.first / per_byte),
                                     (size_t)(DIVIDE_UP(end, per_byte) - first / per_byte)});
}

static bool read_codes(const struct piece_source *source, struct coded_rows *out, struct error *error)
{
    const struct quantized_tensor *tensor = source->tensor->quantized;
    enum weight_format format = tensor->format;
    struct range cover = quantized_cover(tensor, source->columns);
    size_t count = (size_t)source->rows.count;
    size_t read_stride = quantize_row_bytes(format, cover.count);
    size_t stride = quantize_row_bytes(format, out->order.places);
    uint8_t *read = memory_new(count, read_stride);
    out->codes = memory_new(count, stride);
    bool ok = quantized_read_codes(source->checkpoint, tensor, source->rows, cover, read, error);
    for (size_t row = 0; ok && row < count; row++)
        place_codes(format, &out->order, read + row * read_stride, source->columns.first - cover.first,
                    out->codes + row * stride);
    if (ok)
        hash_codes(source, cover, read);
    free(read);
    return ok;
}

/* A shard reads its rows' scales for every group, whichever columns it has. */
static bool read_scales(const struct piece_source *source, struct coded_rows *out, struct error *error)
{
    const struct quantized_tensor *tensor = source->tensor->quantized;
    size_t count = (size_t)source->rows.count;
    size_t groups = (size_t)tensor->groups;
    size_t spans = (size_t)DIVIDE_UP(out->order.places, out->order.span);
    float *scales = memory_new(count * groups, sizeof *scales);
    uint8_t *zeros = memory_new(count, groups);
    out->scales = memory_new(count * spans, sizeof *out->scales);
    out->zeros = memory_new(count, spans);
    bool ok = quantized_read_scales(source->checkpoint, tensor, source->rows, scales, zeros, error);
    for (size_t row = 0; ok && row < count; row++) {
        for (size_t span = 0; span < spans; span++) {
            out->scales[row * spans + span] = scales[row * groups + out->order.span_groups[span]];
            out->zeros[row * spans + span] = zeros[row * groups + out->order.span_groups[span]];
        }
    }
    identity_add_rows(source->holding, key_of(source, ROLE_SCALES), scales, source->rows,
                      groups * sizeof *scales);
    identity_add_rows(source->holding, key_of(source, ROLE_ZEROS), zeros, source->rows, groups);
    free(scales);
    free(zeros);
    return ok;
}

bool coded_rows_read(const struct piece_source *source, struct coded_rows *out, struct error *error)
{
    if (!read_arrangement(source, out, error))
        return false;
    return source->rows.count == 0 || (read_scales(source, out, error) &&
                                       (source->columns.count == 0 || read_codes(source, out, error)));
}

void coded_rows_free(struct coded_rows *rows)
{
    arrangement_free(&rows->order);
    free(rows->codes);
    free(rows->scales);
    free(rows->zeros);
    *rows = (struct coded_rows){0};
}
