/* Recurrent layers with the states of Qwen3.5-0.8B and of one eighth of Nemotron-3-Super. A step reads each
 * state and writes it back, and only the reading is counted. A whole layer also has its products, in 16 bits.
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "benchmarks/kernels/bench.h"

/* So many bytes of states take turns, which no cache holds. */
#define ALL_STATE_BYTES (512 * MIB)

enum {
    HIDDEN = 1024,
    PRODUCTS = 4, /* to the channels, the gates and the rates, and from the heads */
};

struct recurrence_case {
    struct recurrence *recurrence;
    struct state_array states;
    size_t slots;
    size_t next_slot;
    struct weight *products[BENCH_LAYERS][PRODUCTS]; /* of a whole layer */
};

static void recur(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    struct recurrence_case *own = bench->detail;
    const float *in = bench->in;
    struct recurrence_weights weights = {in, in, in, in, in, in, 1e-6F, 0, INFINITY};
    own->next_slot = (own->next_slot + BENCH_MAX_RUNS + batch->run_count) % (own->slots - BENCH_MAX_RUNS);
    struct state_array states = {own->states.first + own->next_slot * own->states.stride, own->states.stride};
    bench->backend->ops->recur(bench->backend, batch, own->recurrence, &weights, states,
                               (struct recurrence_rows){in, in, in, bench->out});
}

static void run_layer(void *context, const struct batch *batch)
{
    const struct bench *bench = context;
    const struct recurrence_case *own = bench->detail;
    for (int i = 0; i < PRODUCTS; i++) {
        if (i == PRODUCTS - 1)
            recur(context, batch);
        bench->backend->ops->linear(bench->backend, batch->row_count, bench->in,
                                    own->products[bench->layer][i], bench->out, DTYPE_FLOAT32);
    }
}

/* Returns the bytes of one layer's. */
static size_t create_products(const struct bench *bench, struct recurrence_shape shape,
                              struct recurrence_case *own)
{
    const struct ops *ops = bench->backend->ops;
    int32_t values = recurrence_heads(&shape) * shape.value_size;
    const struct weight_shape shapes[PRODUCTS] = {{.outputs = recurrence_channels(&shape), .inputs = HIDDEN},
                                                  {.outputs = values, .inputs = HIDDEN},
                                                  {.outputs = recurrence_rates(&shape), .inputs = HIDDEN},
                                                  {.outputs = HIDDEN, .inputs = values}};
    size_t bytes = 0;
    for (int i = 0; i < PRODUCTS; i++) {
        bytes += weight_shape_bytes(shapes[i], bench->backend->weight_dtype);
        for (int layer = 0; layer < BENCH_LAYERS; layer++) {
            struct weight *weight = own->products[layer][i] = ops->weight_create(bench->backend, shapes[i]);
            CHECK(weight);
            for (int32_t first = 0; first < shapes[i].outputs; first += HIDDEN)
                ops->weight_write(bench->backend, weight,
                                  (struct range){first, MIN(HIDDEN, shapes[i].outputs - first)}, bench->in,
                                  DTYPE_FLOAT32);
        }
    }
    return bytes;
}

static void bench_shape(struct bench *bench, const char *rule, struct recurrence_shape shape, float *memory)
{
    static const struct {
        int32_t runs, rows;
    } cases[] = {{1, 1}, {BENCH_MAX_RUNS, 1}, {1, BENCH_MAX_ROWS}};
    size_t floats = recurrence_state_floats(&shape);
    struct recurrence_case own = {bench->backend->ops->recurrence_create(bench->backend, shape),
                                  {memory, floats},
                                  .slots = ALL_STATE_BYTES / sizeof(float) / floats};
    CHECK(own.recurrence);
    bool is_resident = false;
    char layer_name[64];
    snprintf(layer_name, sizeof layer_name, "recurrent layer, %s, 1 row", rule);
    bench->detail = &own;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct batch_run runs[BENCH_MAX_RUNS];
        struct batch_state slots[BENCH_MAX_RUNS];
        for (int32_t run = 0; run < cases[i].runs; run++) {
            runs[run] = (struct batch_run){run * cases[i].rows, cases[i].rows, 1, 0};
            slots[run] = (struct batch_state){run, run, -1, 0};
        }
        bench->batch = (struct batch){.row_count = cases[i].runs * cases[i].rows,
                                      .run_count = cases[i].runs,
                                      .runs = runs,
                                      .states = slots};
        char name[64];
        snprintf(name, sizeof name, "recurrence, %s, %d x %d rows", rule, cases[i].runs, cases[i].rows);
        if (!is_resident && (strstr(name, bench->filter) || strstr(layer_name, bench->filter)))
            is_resident = memset(memory, 0, ALL_STATE_BYTES);
        double elements = (double)recurrence_heads(&shape) * shape.key_size * shape.value_size;
        bench_report(bench, name, recur, (double)(cases[i].runs * floats * sizeof(float)),
                     (shape.rule == RECURRENCE_DELTA ? 7 : 5) * elements * bench->batch.row_count,
                     bench->limits.float32_gflops);
        if (i == 0 && strstr(layer_name, bench->filter))
            bench_report(bench, layer_name, run_layer,
                         (double)(create_products(bench, shape, &own) + floats * sizeof(float)), 0, 0);
    }
    bench->batch = (struct batch){0};
    bench->detail = NULL;
}

void bench_recurrence(struct bench *bench)
{
    float *memory = bench->backend->ops->allocate(bench->backend, ALL_STATE_BYTES);
    CHECK(memory);
    bench_shape(bench, "DeltaNet", (struct recurrence_shape){RECURRENCE_DELTA, 16, 1, 128, 128, 4}, memory);
    bench_shape(bench, "Mamba-2", (struct recurrence_shape){RECURRENCE_MAMBA, 1, 16, 128, 64, 4}, memory);
}
