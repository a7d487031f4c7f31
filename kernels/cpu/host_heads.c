#include "kernels/cpu/host_heads.h"

#include <math.h>

/* Fills one row of rotations. `coordinates` has a position for each axis that `sections` uses. */
static void fill_rotations(const int32_t *coordinates, struct rope_sections sections, int32_t half,
                           const float *frequencies, float amplitude, float *rotations)
{
    for (int32_t i = 0; i < half; i++)
        sincosf((float)coordinates[rope_axis_of(sections, i)] * frequencies[i], &rotations[half + i],
                &rotations[i]);
    for (int32_t i = 0; i < 2 * half; i++)
        rotations[i] *= amplitude;
}

void host_rope_rotations(struct backend *backend, const struct batch *batch, int32_t rotated,
                         const float *frequencies, float amplitude, float *rotations)
{
    (void)backend;
    for (size_t row = 0; row < (size_t)batch->row_count; row++)
        fill_rotations(batch->positions + row, (struct rope_sections){0}, rotated / 2, frequencies, amplitude,
                       rotations + row * rotated);
}

void host_rope_rotations_by_axis(struct backend *backend, const struct batch *batch, int32_t rotated,
                                 const float *frequencies, float amplitude, struct rope_sections sections,
                                 float *rotations)
{
    (void)backend;
    for (size_t row = 0; row < (size_t)batch->row_count; row++)
        fill_rotations(batch->coordinates + 3 * row, sections, rotated / 2, frequencies, amplitude,
                       rotations + row * rotated);
}

/* Pair i is low[i * stride] and high[i * stride]. */
static inline void rotate(float *restrict low, float *restrict high, size_t stride, const float *rotation,
                          size_t half)
{
    for (size_t i = 0; i < half; i++) {
        float x = low[i * stride];
        float y = high[i * stride];
        low[i * stride] = x * rotation[i] - y * rotation[half + i];
        high[i * stride] = y * rotation[i] + x * rotation[half + i];
    }
}

void host_rotate_pairs(float *values, const float *rotation, size_t pairs, bool are_adjacent)
{
    if (are_adjacent)
        rotate(values, values + 1, 2, rotation, pairs);
    else
        rotate(values, values + pairs, 1, rotation, pairs);
}

void host_rotate(const struct attention_shape *shape, float *heads, const float *rotations, int32_t row)
{
    const struct head_layout *layout = &shape->heads;
    size_t half = (size_t)attention_rotated(shape) / 2;
    for (int32_t i = 0; half > 0 && i < layout->queries.count + layout->kv.count;
         i++, heads += layout->head_size)
        host_rotate_pairs(heads, rotations + 2 * half * row, half, shape->adjacent_pairs);
}

void host_rotate_heads(struct backend *backend, int32_t rows, void *qkv, const struct head_layout *heads,
                       const float *rotations)
{
    (void)backend;
    struct attention_shape shape = {.heads = *heads};
    for (int32_t row = 0; row < rows; row++)
        host_rotate(&shape, (float *)qkv + (size_t)row * qkv_width(heads), rotations, row);
}

void host_scale_queries(struct backend *backend, const struct batch *batch, void *qkv,
                        const struct head_layout *heads, struct query_temperature temperature)
{
    (void)backend;
    for (int32_t row = 0; row < batch->row_count; row++) {
        int32_t periods = (batch->positions[row] + temperature.offset) / temperature.period;
        float factor = 1 + temperature.slope * log1pf((float)periods);
        float *queries = (float *)qkv + (size_t)row * qkv_width(heads);
        for (int32_t i = 0; periods > 0 && i < heads->queries.count * heads->head_size; i++)
            queries[i] *= factor;
    }
}

int32_t host_square_place(const struct head_layout *heads, int32_t query_heads, int32_t head)
{
    if (head < heads->queries.count)
        return heads->queries.first + head;
    int32_t kv_head = heads->kv.first + head - heads->queries.count;
    int32_t first_query = kv_head * heads->group_size - heads->queries.first;
    return first_query >= 0 && first_query < heads->queries.count ? query_heads + kv_head : -1;
}
