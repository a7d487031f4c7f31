/* The reference back end's caches of entries, and its other operations for sparse attention. */
#include <math.h>
#include <stdlib.h>

#include "kernels/cpu/reference.h"

static void normalize(const struct head_change *change, double *values)
{
    double count = change->normed.count;
    double mean = 0;
    for (int32_t i = 0; change->bias && i < change->normed.count; i++)
        mean += values[i] / count;
    double squares = 0;
    for (int32_t i = 0; i < change->normed.count; i++)
        squares += (values[i] - mean) * (values[i] - mean);
    for (int32_t i = 0; i < change->normed.count; i++)
        values[i] = (values[i] - mean) / sqrt(squares / count + change->epsilon) *
                        (change->scale ? change->scale[i] : 1) +
                    (change->bias ? change->bias[i] : 0);
}

static void rotate(const struct head_change *change, int32_t position, double *values)
{
    int32_t half = change->rotated.count / 2;
    for (int32_t i = 0; i < half; i++) {
        double angle = (float)position * change->frequencies[i] * (change->turns_back ? -1.0F : 1.0F);
        double *low = values + (change->adjacent_pairs ? 2 * i : i);
        double *high = low + (change->adjacent_pairs ? 1 : half);
        double x = *low;
        *low = (x * cos(angle) - *high * sin(angle)) * change->amplitude;
        *high = (*high * cos(angle) + x * sin(angle)) * change->amplitude;
    }
}

static void change_head(const struct head_change *change, int32_t position, const float *in, float *out)
{
    double *values = memory_new((size_t)change->size, sizeof *values);
    for (int32_t i = 0; i < change->size; i++)
        values[i] = in[i];
    normalize(change, values + change->normed.first);
    rotate(change, position, values + change->rotated.first);
    for (int32_t i = 0; i < change->size; i++)
        out[i] = (float)values[i];
    free(values);
}

static float *head_at(struct head_rows rows, size_t row, size_t head)
{
    return (float *)rows.values + row * rows.row_stride + head * rows.head_stride;
}

static void change_heads(struct backend *backend, const struct batch *batch, int32_t heads,
                         const struct head_change *change, struct head_rows in, struct head_rows out)
{
    (void)backend;
    for (size_t row = 0; row < (size_t)batch->row_count; row++)
        for (size_t head = 0; head < (size_t)heads; head++)
            change_head(change, batch->positions[row], head_at(in, row, head), head_at(out, row, head));
}

static void multiply_head(const struct head_product *product, size_t head, const float *in, float *out)
{
    size_t lines = (size_t)product->lines.count;
    size_t columns = (size_t)product->columns;
    size_t start = (head * product->head_lines + product->lines.first) * columns;
    for (size_t output = 0; output < (product->to_columns ? columns : lines); output++) {
        double sum = 0;
        for (size_t input = 0; input < (product->to_columns ? lines : columns); input++) {
            size_t at = product->to_columns ? input * columns + output : output * columns + input;
            sum +=
                (double)in[input] * dtype_load(product->weight->values, product->weight->dtype, start + at);
        }
        out[output] = (float)sum;
    }
}

static void multiply_by_heads(struct backend *backend, int32_t rows, const struct head_product *product,
                              struct head_rows in, struct head_rows out)
{
    (void)backend;
    for (size_t row = 0; row < (size_t)rows; row++)
        for (size_t head = 0; head < (size_t)product->heads; head++)
            multiply_head(product, head, head_at(in, row, head), head_at(out, row, head));
}

static double load(struct host_entry entry, enum dtype dtype, size_t index)
{
    return (double)dtype_load(entry.elements, dtype, index) * *entry.scale;
}

static void change_and_store(const struct head_change *change, int32_t position, const float *in,
                             struct host_entry entry, enum dtype dtype)
{
    float values[ENTRY_MAX_WIDTH] = {0};
    change_head(change, position, in, values);
    *entry.scale = host_entry_scale(dtype, values, (size_t)change->size);
    for (size_t i = 0; i < ROUND_UP((size_t)change->size, ENTRY_ALIGNMENT); i++)
        dtype_store(entry.elements, dtype, i, values[i] / *entry.scale);
}

static void store_entries(struct backend *backend, const struct batch *batch,
                          const struct head_change *change, struct head_rows in,
                          const struct entry_cache *cache)
{
    (void)backend;
    for (int32_t row = 0; row < batch->row_count; row++) {
        struct host_entry entry = host_entry_ended_by(batch, cache, row);
        if (entry.elements)
            change_and_store(change, batch->positions[row], head_at(in, (size_t)row, 0), entry, cache->dtype);
    }
}

/* Element `index` of the entry that `row` ends, before it is changed. */
static float pool_element(const struct batch *batch, const struct compressor *compressor, int32_t row,
                          size_t index)
{
    int32_t period = compressor->entries.layout.period;
    int32_t own_first = batch->positions[row] + 1 - period;
    size_t values = (size_t)compressor->inputs.layout.width / 2;
    double peak = -INFINITY;
    double total = 0;
    double sum = 0;
    for (int32_t at = MAX(own_first - period * compressor->overlaps, 0); at < own_first + period; at++) {
        struct host_entry input = host_entry_before(batch, &compressor->inputs, row, at);
        size_t column = index + (compressor->overlaps && at >= own_first ? values / 2 : 0);
        double gate = load(input, compressor->inputs.dtype, values + column) +
                      compressor->biases[at % period * values + column];
        double new_peak = fmax(peak, gate);
        total = total * exp(peak - new_peak) + exp(gate - new_peak);
        sum =
            sum * exp(peak - new_peak) + exp(gate - new_peak) * load(input, compressor->inputs.dtype, column);
        peak = new_peak;
    }
    return (float)(sum / total);
}

static void compress_entries(struct backend *backend, const struct batch *batch,
                             const struct compressor *compressor)
{
    (void)backend;
    const struct entry_cache *cache = &compressor->entries;
    for (int32_t row = 0; row < batch->row_count; row++) {
        int32_t end = batch->positions[row] + 1;
        struct host_entry entry = host_entry_ended_by(batch, cache, row);
        if (end % cache->layout.period != 0 || !entry.elements)
            continue;
        float pooled[ENTRY_MAX_WIDTH] = {0};
        for (size_t i = 0; i < (size_t)cache->layout.width; i++)
            pooled[i] = pool_element(batch, compressor, row, i);
        change_and_store(&compressor->change, end - cache->layout.period, pooled, entry, cache->dtype);
    }
}

static double dot(const float *query, size_t size, struct host_entry key, enum dtype dtype)
{
    double sum = 0;
    for (size_t i = 0; i < size; i++)
        sum += query[i] * load(key, dtype, i);
    return sum;
}

void reference_rank_entries(struct backend *backend, const struct ranking *ranking)
{
    (void)backend;
    size_t heads = (size_t)ranking->sparse->shape.index_heads;
    size_t size = (size_t)ranking->sparse->shape.index_size;
    for (int32_t i = 0, row = ranking->rows.first; i < ranking->rows.count; i++, row++) {
        for (int32_t entry = 0; entry < ranking->counts[i]; entry++) {
            struct host_entry key = host_entry_of(&ranking->keys, row, entry);
            double score = 0;
            for (size_t head = row * heads; key.elements && head < (row + 1) * heads; head++)
                score += ranking->weights[head] *
                         fmax(dot(ranking->queries + head * size, size, key, ranking->keys.cache.dtype), 0);
            ranking->sparse->ranks[(size_t)i * ranking->sparse->most_entries + entry] =
                key.elements ? host_rank_of((float)score) : 0;
        }
    }
}

/* One head's softmax so far. */
struct running_head {
    const struct entry_call *call;
    const float *query;
    double peak;
    double total;
    double *sums;
};

static void take_entry(void *context, struct host_entry entry, enum dtype dtype)
{
    struct running_head *head = context;
    const struct sparse_shape *shape = &head->call->sparse->shape;
    double score = dot(head->query, (size_t)shape->size, entry, dtype) * head->call->layer->scale;
    double peak = fmax(head->peak, score);
    double kept = exp(head->peak - peak);
    double weight = exp(score - peak);
    head->peak = peak;
    head->total = head->total * kept + weight;
    for (size_t i = 0; i < (size_t)shape->value_size; i++)
        head->sums[i] = head->sums[i] * kept + weight * load(entry, dtype, i);
}

void reference_attend_to_entries(struct backend *backend, const struct entry_call *call)
{
    (void)backend;
    const struct sparse_shape *shape = &call->sparse->shape;
    const float *sinks = call->log_sums ? NULL : call->layer->sinks;
    for (size_t index = 0; index < (size_t)call->rows.count * call->heads; index++) {
        struct running_head head = {
            call, call->queries + index * shape->size, .peak = sinks ? sinks[index % call->heads] : -INFINITY,
            .total = sinks ? 1 : 0, .sums = memory_new((size_t)shape->value_size, sizeof(double))};
        host_visit_entries(call, call->rows.first + (int32_t)(index / call->heads), take_entry, &head);
        for (size_t i = 0; i < (size_t)shape->value_size; i++)
            call->out[index * shape->value_size + i] = (float)(head.sums[i] / head.total);
        if (call->log_sums)
            call->log_sums[index] = (float)(head.peak + log(head.total));
        free(head.sums);
    }
}

void reference_add_entries(struct ops *ops)
{
    ops->change_heads = change_heads;
    ops->multiply_by_heads = multiply_by_heads;
    ops->store_entries = store_entries;
    ops->compress_entries = compress_entries;
}
