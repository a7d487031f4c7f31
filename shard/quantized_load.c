/* A back end wants each scale to cover whole groups of QUANTIZE_GROUP neighbouring inputs. Where a shard's
 * columns do not lie so, because of act-order or of where its slice begins, they are stored sorted by scale,
 * with padding between, and the back end reorders the inputs to match. */
#include "shard/quantized_load.h"

#include <stdlib.h>

#include "common/activity.h"

/* About how many codes are read at once. GPTQ and AWQ need many outputs at a time for reads of any length. */
#define CODES_AT_ONCE (8 << 20)

struct arrangement {
    int32_t places;       /* stored columns */
    int32_t span;         /* how many of them share a scale */
    int32_t *sources;     /* [places] the column of the slice, or -1 for padding */
    int32_t *span_groups; /* [spans] the checkpoint's group */
    bool reordered;
};

static int32_t common_divisor(int32_t a, int32_t b)
{
    while (b != 0) {
        int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static struct arrangement arrange(const int32_t *groups, int32_t columns, int32_t group_count)
{
    struct arrangement order = {0};
    int32_t *next = memory_new((size_t)group_count, sizeof *next); /* first its size, then its next place */
    for (int32_t i = 0; i < columns; i++)
        next[groups[i]]++;
    for (int32_t group = 0; group < group_count; group++) {
        int32_t size = next[group];
        if (size == 0)
            continue;
        next[group] = ROUND_UP(order.places, QUANTIZE_GROUP);
        order.span = common_divisor(order.span, next[group]);
        order.places = next[group] + size;
    }
    order.span = order.span ? order.span : quantize_whole_row(order.places);
    size_t padded = (size_t)ROUND_UP(order.places, QUANTIZE_GROUP);
    order.sources = memory_new(padded, sizeof *order.sources);
    order.span_groups = memory_new((size_t)DIVIDE_UP(order.places, order.span), sizeof *order.span_groups);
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

/* `row` is zeroed. The slice's first column is at `skipped` in `read`. */
static void place_codes(enum weight_format format, const struct arrangement *order, const uint8_t *read,
                        int32_t skipped, uint8_t *row)
{
    if (!order->reordered && skipped == 0) {
        memcpy(row, read, (size_t)DIVIDE_UP(order->places, format == WEIGHT_INT4 ? 2 : 1));
        return;
    }
    for (int32_t place = 0; place < order->places; place++) {
        int32_t source = order->sources[place];
        uint8_t code = source < 0 ? 0 : quantize_code_at(format, read, (size_t)skipped + source);
        if (format == WEIGHT_INT4)
            row[place / 2] |= (uint8_t)(code << (place % 2 * 4));
        else
            row[place] = code;
    }
}

struct transfer {
    const struct checkpoint *checkpoint;
    struct backend *backend;
    struct weight *weight;
    struct range columns;
    struct arrangement order;
    int32_t written; /* rows */
    struct error *error;
};

static bool transfer_rows(struct transfer *transfer, const struct quantized_tensor *tensor, struct range rows)
{
    const struct arrangement *order = &transfer->order;
    enum weight_format format = tensor->config.format;
    struct range cover = quantized_cover(tensor, transfer->columns);
    size_t count = (size_t)rows.count;
    size_t read_stride = quantize_row_bytes(format, cover.count);
    size_t stride = quantize_row_bytes(format, order->places);
    size_t groups = (size_t)tensor->groups;
    size_t spans = (size_t)DIVIDE_UP(order->places, order->span);

    /* Each holds what was read, and then what is written. */
    uint8_t *codes = memory_new(count, read_stride + stride);
    float *scales = memory_new(count * (groups + spans), sizeof *scales);
    uint8_t *zeros = memory_new(count, groups + spans);
    bool ok = quantized_read_codes(transfer->checkpoint, tensor, rows, cover, codes, transfer->error) &&
              quantized_read_scales(transfer->checkpoint, tensor, rows, scales, zeros, transfer->error);
    for (size_t row = 0; ok && row < count; row++) {
        place_codes(format, order, codes + row * read_stride, transfer->columns.first - cover.first,
                    codes + count * read_stride + row * stride);
        for (size_t span = 0; span < spans; span++) {
            scales[count * groups + row * spans + span] = scales[row * groups + order->span_groups[span]];
            zeros[count * groups + row * spans + span] = zeros[row * groups + order->span_groups[span]];
        }
    }
    struct weight_codes placed = {codes + count * read_stride, scales + count * groups,
                                  zeros + count * groups};
    if (ok)
        transfer->backend->ops->weight_write_codes(transfer->backend, transfer->weight,
                                                   (struct range){transfer->written, rows.count}, &placed);
    transfer->written += rows.count;
    activity_note();
    free(codes);
    free(scales);
    free(zeros);
    return ok;
}

static enum quantized_outcome fill(struct transfer *transfer, const struct weight_part *parts, int count,
                                   struct weight_shape shape)
{
    struct backend *backend = transfer->backend;
    const struct arrangement *order = &transfer->order;
    if (order->reordered && shape.exact_block) {
        error_format(
            transfer->error,
            "--deterministic on a CPU does not support tensor %s, which has act-order or quantization "
            "groups that cut through heads; leave it out",
            parts[0].tensor->name);
        return QUANTIZED_FAILED;
    }
    transfer->weight = backend->ops->weight_create(backend, shape);
    if (!transfer->weight ||
        (order->reordered &&
         !backend->ops->weight_reorder(backend, transfer->weight, order->sources, transfer->columns.count)))
        return QUANTIZED_NO_MEMORY;
    int32_t at_once = ROUND_UP(DIVIDE_UP(CODES_AT_ONCE, MAX(order->places, 1)), 8);
    for (const struct weight_part *part = parts; order->places > 0 && part < parts + count; part++) {
        for (int32_t done = 0; done < part->rows.count; done += at_once) {
            struct range rows = {part->rows.first + done, MIN(at_once, part->rows.count - done)};
            if (!transfer_rows(transfer, part->tensor->quantized, rows))
                return QUANTIZED_FAILED;
        }
    }
    return QUANTIZED_LOADED;
}

enum quantized_outcome quantized_load(const struct checkpoint *checkpoint, struct backend *backend,
                                      struct quantized_slice slice, struct weight_shape *shape,
                                      struct weight **weight, struct error *error)
{
    struct transfer transfer = {checkpoint, backend, .columns = slice.columns, .error = error};
    const struct quantized_tensor *first = slice.parts[0].tensor->quantized;
    int32_t *groups = memory_new((size_t)slice.columns.count, sizeof *groups);
    enum quantized_outcome outcome = QUANTIZED_FAILED;
    if (quantized_read_groups(checkpoint, first, slice.columns, groups, error)) {
        transfer.order = arrange(groups, slice.columns.count, first->groups);
        shape->format = first->config.format;
        shape->inputs = transfer.order.places;
        shape->scale_span = transfer.order.span;
        outcome = fill(&transfer, slice.parts, slice.part_count, *shape);
        *weight = transfer.weight;
    }
    free(groups);
    free(transfer.order.sources);
    free(transfer.order.span_groups);
    return outcome;
}

struct weight_shape quantized_estimate(const struct quantization_config *config, struct weight_shape shape)
{
    if (config->method) {
        shape.format = config->format;
        shape.scale_span = quantize_whole_row(config->group_size ? config->group_size : shape.inputs);
    }
    return shape;
}
