/* Recurrent layers: a step's lists of runs, which kernels take them, and their scratch. */
#include <stdlib.h>

#include "kernels/cuda/backend.h"

enum {
    /* Of a sparse list: blocks for each multiprocessor, which then take further runs in turn. */
    SPARSE_BLOCKS = 4,
    MOST_RUNS_AT_ONCE = 65535, /* a grid's second dimension */
};

_Static_assert(sizeof(struct chunk_factors) == CHUNK_FACTORS_BYTES, "memory estimates count on it");

static struct recurrent_counts most_of(const struct cuda_backend *cuda, int32_t rows)
{
    int32_t runs = MIN(rows, cuda->options.max_slots);
    int32_t long_runs = MIN(runs, rows / 2);
    return (struct recurrent_counts){long_runs, runs, cuda_most_chunks(&cuda->options, rows)};
}

struct recurrent_counts cuda_recurrent_work_of_bucket(const struct cuda_backend *cuda,
                                                      struct step_bucket bucket)
{
    struct recurrent_counts most = most_of(cuda, cuda->options.has_states ? bucket.rows : 0);
    return bucket.is_mixed ? most : (struct recurrent_counts){.single_runs = most.single_runs};
}

struct recurrent_counts cuda_most_recurrent_work(const struct cuda_backend *cuda)
{
    return cuda_recurrent_work_of_bucket(cuda,
                                         (struct step_bucket){cuda->options.max_rows, .is_mixed = true});
}

struct recurrent_counts cuda_plan_recurrence(const struct cuda_backend *cuda, const struct batch *batch,
                                             struct recurrent_work lists)
{
    struct recurrent_counts used = {0};
    for (int32_t i = 0; cuda->options.has_states && i < batch->run_count; i++) {
        struct recurrent_run run = {{batch->runs[i].first_row, batch->runs[i].row_count},
                                    .first_chunk = used.chunks,
                                    .slots = batch->states ? batch->states[i]
                                                           : (struct batch_state){-1, -1, -1, 0}};
        if (run.slots.snapshot >= 0)
            run.shortfall = ROUND_UP(run.slots.snapshot_rows, CHUNK_ROWS) - run.slots.snapshot_rows;
        bool is_long = run.rows.count > 1;
        int32_t index = is_long ? used.long_runs++ : lists.counts.long_runs + used.single_runs++;
        used.chunks += is_long ? recurrent_chunks(&run) : 0;
        if (!lists.runs)
            continue;
        lists.runs[index] = run;
        for (int32_t chunk = run.first_chunk; chunk < used.chunks; chunk++)
            lists.chunk_runs[chunk] = index;
    }
    return used;
}

static bool uses_chunks(const struct cuda_backend *cuda, struct recurrence_shape shape)
{
    return cuda_may_chunk(&cuda->options, shape) && cuda_may_use(cuda, VARIANT_CHUNKED_RECURRENCE);
}

struct recurrence *cuda_recurrence_create(struct backend *backend, struct recurrence_shape shape)
{
    struct cuda_backend *cuda = cuda_of(backend);
    CHECK(cuda->options.has_states && shape.taps <= RECURRENCE_MAX_TAPS);
    struct recurrence *recurrence = memory_new(1, sizeof *recurrence);
    recurrence->shape = shape;
    ARRAY_PUSH(&cuda->recurrences, recurrence);
    if (!uses_chunks(cuda, shape))
        return recurrence;
    size_t convolved = cuda_convolved_bytes(&cuda->options, shape);
    recurrence->convolved = convolved > 0 ? cuda_scratch(cuda, convolved, 1) : cuda->gate_and_up;
    recurrence->factors = cuda_scratch(cuda, cuda_chunk_factors_bytes(&cuda->options, shape), 1);
    return cuda->failed ? NULL : recurrence;
}

void cuda_recurrence_stop(struct cuda_backend *cuda)
{
    for (size_t i = 0; i < cuda->recurrences.count; i++)
        free(cuda->recurrences.items[i]);
    free(cuda->recurrences.items);
}

static struct recurrence_arguments with_runs(const struct cuda_backend *cuda,
                                             struct recurrence_arguments call, struct range runs)
{
    int32_t run_blocks =
        recurrence_heads(&call.shape) * DIVIDE_UP(call.shape.value_size, CHUNKED_VALUE_SLICE);
    int32_t to_fill = DIVIDE_UP(SPARSE_BLOCKS * cuda->properties.multiProcessorCount, run_blocks);
    call.runs += runs.first;
    call.run_count = runs.count;
    call.runs_at_once = MIN(runs.count, cuda->step.recurrent.is_sparse ? to_fill : MOST_RUNS_AT_ONCE);
    return call;
}

void cuda_recur(struct backend *backend, const struct batch *batch, const struct recurrence *recurrence,
                const struct recurrence_weights *weights, struct state_array states,
                struct recurrence_rows rows)
{
    struct cuda_backend *cuda = cuda_of(backend);
    const struct recurrent_work *work = &cuda->step.recurrent;
    struct recurrent_counts counts = work->counts;
    if (recurrence->shape.groups == 0)
        return;
    struct recurrence_arguments all = {.shape = recurrence->shape,
                                       .weights = *weights,
                                       .states = states,
                                       .rows = rows,
                                       .dtype = backend->activation_dtype,
                                       .row_count = batch->row_count,
                                       .runs = work->runs,
                                       .run_count = counts.long_runs + counts.single_runs,
                                       .chunk_runs = work->chunk_runs,
                                       .chunk_count = counts.chunks,
                                       .convolved = recurrence->convolved,
                                       .factors = recurrence->factors};
    struct recurrence_arguments long_runs = with_runs(cuda, all, (struct range){0, counts.long_runs});
    struct recurrence_arguments single_runs =
        with_runs(cuda, all, (struct range){counts.long_runs, counts.single_runs});
    if (uses_chunks(cuda, all.shape)) {
        CUDA_TRY(cuda, launch_chunk_factors(&long_runs, cuda_queue(cuda)));
        CUDA_TRY(cuda, launch_chunked_recurrence(&long_runs, cuda_queue(cuda)));
    } else {
        CUDA_TRY(cuda, launch_stepwise_recurrence(&long_runs, cuda_queue(cuda)));
    }
    CUDA_TRY(cuda, launch_stepwise_recurrence(&single_runs, cuda_queue(cuda)));
    CUDA_TRY(cuda, launch_finish_recurrence(&all, cuda_queue(cuda)));
}
