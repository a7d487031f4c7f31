#include "tests/unit/conformance/growth.h"

#include <stdlib.h>

struct rig_shape growth_shape(struct rig_shape shape, const struct growth_plan *plan)
{
    int32_t lengths[GROWN_SEQUENCES] = {0};
    for (int step = 0; step < plan->steps; step++) {
        const int32_t *rows = plan->rows[step];
        shape.max_rows = MAX(shape.max_rows, rows[0] + rows[1]);
        for (int sequence = 0; sequence < GROWN_SEQUENCES; sequence++) {
            lengths[sequence] += rows[sequence];
            shape.max_context = MAX(shape.max_context, lengths[sequence]);
        }
    }
    shape.page_tables = GROWN_TABLES;
    return shape;
}

static int32_t sequence_pages(const struct growth *growth)
{
    return DIVIDE_UP(growth->longest, KV_PAGE_TOKENS);
}

/* An odd count of pages, so that taking every second one scatters them. */
struct growth growth_start(struct rig *rig)
{
    struct growth growth = {rig, .longest = rig->shape.max_context};
    growth.pages = GROWN_SEQUENCES * sequence_pages(&growth) + 1;
    rig->reads_kv = true;
    return growth;
}

/* [tables, sequences, the pages of one] */
static int32_t *make_tables(const struct growth *growth)
{
    struct team team = rig_team(growth->rig);
    int32_t each = GROWN_SEQUENCES * sequence_pages(growth);
    int32_t *pages = memory_new((size_t)GROWN_TABLES * each, sizeof *pages);
    for (int32_t i = 0; i < each; i++) {
        bool is_held = !team_divides(&team) || i % sequence_pages(growth) % team.size == team.place;
        pages[i] = 2 * i % growth->pages;
        pages[each + i] = is_held ? (2 * i + 5) % growth->pages : -1;
    }
    return pages;
}

void growth_run(struct growth *growth, const struct growth_plan *plan, void (*step)(void *context),
                void *context)
{
    size_t most = (size_t)growth->rig->shape.max_rows;
    int32_t each = GROWN_SEQUENCES * sequence_pages(growth);
    int32_t *pages = make_tables(growth);
    int32_t *positions = memory_new(most, sizeof *positions);
    int32_t *sequences = memory_new(most, sizeof *sequences);
    int32_t *kv_rows = memory_new(GROWN_TABLES * most, sizeof *kv_rows);
    int32_t *shifts = memory_new(GROWN_TABLES * most, sizeof *shifts);
    int32_t lengths[GROWN_SEQUENCES] = {0};
    struct batch_run runs[GROWN_SEQUENCES];
    struct batch *batch = &growth->batch;
    for (int index = 0; index < plan->steps; index++) {
        *batch = (struct batch){.page_count = GROWN_TABLES * each,
                                .tokens = positions,
                                .positions = positions,
                                .kv_rows = kv_rows,
                                .runs = runs,
                                .pages = pages,
                                .page_shifts = shifts};
        for (int32_t sequence = 0; sequence < GROWN_SEQUENCES; sequence++) {
            int32_t rows = plan->rows[index][sequence];
            if (rows > 0)
                runs[batch->run_count++] = (struct batch_run){batch->row_count, rows, lengths[sequence],
                                                              sequence * sequence_pages(growth)};
            for (; rows > 0; rows--, batch->row_count++) {
                positions[batch->row_count] = lengths[sequence]++;
                sequences[batch->row_count] = sequence;
            }
        }
        for (int32_t i = 0; i < GROWN_TABLES * batch->row_count; i++) {
            int32_t row = i % batch->row_count;
            shifts[i] = i / batch->row_count * each;
            int32_t page =
                pages[shifts[i] + sequences[row] * sequence_pages(growth) + positions[row] / KV_PAGE_TOKENS];
            kv_rows[i] = page < 0 ? -1 : page * KV_PAGE_TOKENS + positions[row] % KV_PAGE_TOKENS;
        }
        growth->sequences = sequences;
        growth->is_seen = index >= plan->unseen_steps;
        step(context);
    }
    *batch = (struct batch){0};
    growth->sequences = NULL;
    free(pages), free(positions), free(sequences), free(kv_rows), free(shifts);
}

void growth_end(struct growth *growth)
{
    free(growth->outputs);
}

float growth_value(uint64_t key, int32_t sequence, int32_t index, int32_t column)
{
    uint64_t of_vector = random_at(key, (uint64_t)index * GROWN_SEQUENCES + (uint64_t)sequence);
    return (float)((int)(random_at(of_vector, (uint64_t)column) % 17) - 8) / 8;
}

void *growth_matrix(const struct growth *growth, uint64_t key, struct range columns, int32_t period,
                    enum dtype dtype)
{
    size_t count = (size_t)growth->batch.row_count * columns.count;
    float *values = memory_new(count, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        size_t row = i / columns.count;
        values[i] = growth_value(key, growth->sequences[row], growth->batch.positions[row] / period,
                                 columns.first + (int32_t)(i % columns.count));
    }
    void *device = rig_upload(growth->rig, values, count, dtype);
    free(values);
    return device;
}

float *growth_sinks(struct rig *rig, struct range heads)
{
    float *values = memory_new((size_t)heads.count, sizeof *values);
    for (int32_t i = 0; i < heads.count; i++)
        values[i] = 4 * growth_value(0, 0, 0, heads.first + i);
    float *device = rig_upload(rig, values, (size_t)heads.count, DTYPE_FLOAT32);
    free(values);
    return device;
}

struct entry_cache growth_entry_cache(const struct growth *growth, struct entry_layout layout, int32_t table)
{
    struct backend *backend = growth->rig->backend;
    enum dtype dtype = entry_dtype(layout, backend->kv_dtype);
    size_t stride = entry_page_bytes(layout, dtype) + 64;
    size_t bytes = stride * (size_t)growth->pages;
    char *host = memset(memory_new(bytes, 1), 0xFF, bytes);
    struct entry_cache cache = {backend->ops->allocate(backend, bytes), stride, layout, dtype, table};
    assert_non_null(cache.pages);
    backend->ops->upload(backend, cache.pages, host, bytes);
    free(host);
    return cache;
}

void growth_record(struct growth *growth, const void *out, int32_t width)
{
    struct rig *rig = growth->rig;
    size_t first = rig->results.count;
    if (width == 0)
        return;
    if (!growth->outputs) {
        growth->output_count = (size_t)GROWN_SEQUENCES * growth->longest * width;
        growth->outputs = memory_new(growth->output_count, sizeof *growth->outputs);
    }
    rig_record(rig, out, (size_t)growth->batch.row_count * width, rig->backend->activation_dtype);
    for (size_t row = 0; row < (size_t)growth->batch.row_count; row++)
        memcpy(growth->outputs +
                   ((size_t)growth->sequences[row] * growth->longest + growth->batch.positions[row]) * width,
               rig->results.items + first + row * width, width * sizeof(float));
}

void growth_assert_same_bits(struct rig_shape shape, const struct growth_plan plans[2],
                             struct growth (*run)(struct rig *rig, const struct growth_plan *plan,
                                                  const void *detail),
                             const void *detail)
{
    struct rig rigs[2];
    struct growth grown[2];
    shape.deterministic = true;
    for (int turn = 0; turn < 2; turn++) {
        rig_open(&rigs[turn], rig_subject, growth_shape(shape, &plans[turn]));
        grown[turn] = run(&rigs[turn], &plans[turn], detail);
    }
    assert_true(grown[0].output_count > 0 && grown[0].output_count == grown[1].output_count);
    assert_memory_equal(grown[0].outputs, grown[1].outputs, grown[0].output_count * sizeof(float));
    for (int turn = 0; turn < 2; turn++) {
        growth_end(&grown[turn]);
        rig_close(&rigs[turn]);
    }
}
