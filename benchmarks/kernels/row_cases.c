/* The operations that pass once over a prompt's rows. Each writes its rows back, and only the reading is
 * counted. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"

enum {
    WIDTH = 2048,
    MATRIX = BENCH_MAX_ROWS * WIDTH,
    QUERY_HEADS = 12,
    KV_HEADS = 2,
    HEAD_SIZE = 128,
    QUERIES = QUERY_HEADS * HEAD_SIZE,
    QUERIES_AND_KEYS = QUERIES + KV_HEADS * HEAD_SIZE,
};

static const struct head_layout heads = {
    {0, QUERY_HEADS}, {0, KV_HEADS}, QUERY_HEADS / KV_HEADS, HEAD_SIZE, 0};

/* Two matrices [rows, WIDTH]. */
struct operands {
    const float *read;
    float *changed;
};

struct row_case {
    const char *name;
    void (*call)(const struct bench *bench, const struct batch *batch, struct operands matrices);
    int32_t floats_read; /* in each row */
};

struct row_turn {
    const struct row_case *tried;
    float *memory; /* [BENCH_LAYERS, 2, MATRIX] */
};

static void gate(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    bench->backend->ops->gate_rows(bench->backend, batch->row_count, WIDTH, matrices.changed, matrices.read,
                                   WIDTH);
}

static void normalize(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    struct row_norm norm = {bench->in, 1e-6F, WIDTH, 1, DTYPE_FLOAT32, DTYPE_FLOAT32, true};
    bench->backend->ops->normalize_rows(bench->backend, batch->row_count, matrices.read, &norm,
                                        matrices.changed);
}

static void normalize_across_heads(const struct bench *bench, const struct batch *batch,
                                   struct operands matrices)
{
    struct head_norms norms = {bench->in, bench->in, .epsilon = 1e-6F};
    bench->backend->ops->normalize_across_heads(bench->backend, batch->row_count, matrices.changed, &heads,
                                                QUERY_HEADS, &norms, bench->out);
}

static void scale_queries(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    bench->backend->ops->scale_queries(bench->backend, batch, matrices.changed, &heads,
                                       (struct query_temperature){0.1F, 1, 1});
}

static void rotate_heads(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    bench->backend->ops->rotate_heads(bench->backend, batch->row_count, matrices.changed, &heads, bench->in);
}

static void make_rotations(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    bench->backend->ops->rope_rotations_by_axis(bench->backend, batch, HEAD_SIZE, bench->in, 1,
                                                (struct rope_sections){20, 20}, matrices.changed);
}

static void add_supplied(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    bench->backend->ops->add_supplied(bench->backend, batch, WIDTH, matrices.read, 0, matrices.changed);
}

static void copy(const struct bench *bench, const struct batch *batch, struct operands matrices)
{
    bench->backend->ops->copy(bench->backend, matrices.changed, matrices.read,
                              sizeof(float) * WIDTH * (size_t)batch->row_count);
}

static void call_in_turn(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct row_turn *turn = bench->detail;
    float *first = turn->memory + (size_t)bench->layer * 2 * MATRIX;
    turn->tried->call(bench, batch, (struct operands){first, first + MATRIX});
}

/* The changed matrix starts as zeros, which repeated products cannot turn into slow subnormal numbers. */
static void fill(const struct bench *bench, float *memory)
{
    for (size_t layer = 0; layer < BENCH_LAYERS; layer++) {
        memcpy(memory + layer * 2 * MATRIX, bench->in, sizeof(float) * MATRIX);
        memset(memory + (layer * 2 + 1) * MATRIX, 0, sizeof(float) * MATRIX);
    }
}

void bench_rows(struct bench *bench)
{
    static const struct row_case cases[] = {
        {"sigmoid gate", gate, 2 * WIDTH},
        {"norm into a sum", normalize, 2 * WIDTH},
        {"norms across heads", normalize_across_heads, QUERIES_AND_KEYS},
        {"query temperature", scale_queries, QUERIES},
        {"rotating heads", rotate_heads, QUERIES_AND_KEYS},
        {"rotations by axis", make_rotations, HEAD_SIZE}, /* it reads next to nothing; these are written */
        {"added image rows", add_supplied, 2 * WIDTH},
        {"copy", copy, WIDTH},
    };
    struct row_turn turn = {
        .memory = bench->backend->ops->allocate(bench->backend, sizeof(float) * BENCH_LAYERS * 2 * MATRIX)};
    CHECK(turn.memory);
    bench->detail = &turn;
    bench->batch = (struct batch){.row_count = BENCH_MAX_ROWS,
                                  .tokens = bench->counting,
                                  .positions = bench->counting,
                                  .coordinates = bench->counting};
    for (turn.tried = cases; turn.tried < cases + COUNT_OF(cases); turn.tried++) {
        char name[64];
        snprintf(name, sizeof name, "%s, %d rows", turn.tried->name, BENCH_MAX_ROWS);
        if (!strstr(name, bench->filter))
            continue;
        fill(bench, turn.memory);
        bench_report(bench, name, call_in_turn,
                     (double)sizeof(float) * BENCH_MAX_ROWS * turn.tried->floats_read, 0, 0);
    }
    bench->batch = (struct batch){0};
    bench->detail = NULL;
}
