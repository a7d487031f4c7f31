/* CUDA graphs of decoding steps, and of small steps with longer runs. All are recorded at start, so a capture
 * that fails can only cost speed: the shards then agree to launch eagerly. A graph holds the forward function
 * up to the logits. Transfers between stages and sampling are enqueued around it, so one graph serves any
 * stage's pace and any sampling options.
 */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "kernels/cuda/backend.h"

enum {
    LARGEST_BUCKET = 1024,      /* beyond it, a step is long enough to hide its launches */
    LARGEST_MIXED_BUCKET = 128, /* beyond it, padding costs more than a graph saves */
    COMPARED_ROWS = 3,          /* which a bucket pads */
};

_Static_assert((int)LARGEST_MIXED_BUCKET < CUDA_LEAST_EXPANDED_ROWS,
               "the launches of an expanded run depend on its context, so no graph may have one");
_Static_assert((int)LARGEST_MIXED_BUCKET < TEAM_LEAST_GATHERED_ROWS, "and so do those of a gathered run");

/* Of a logprob. NCCL may add in another order in a graph, and 16-bit roundings then fall differently in every
 * later layer. A shard that sums with no other must give the same bits. */
static const float SUMMED_TOLERANCE = 0.25F;

static const int32_t base_model_slots[COMPARED_ROWS] = {0};

static int32_t largest_bucket(const struct cuda_backend *cuda, bool is_mixed)
{
    int32_t rows = cuda->options.max_rows;
    if (is_mixed)
        return cuda_uses_graphs(cuda) ? MIN(rows, LARGEST_MIXED_BUCKET) : 0;
    return MIN(MIN(cuda->options.max_slots, rows), LARGEST_BUCKET);
}

/* Decoding steps have 1, 2, 4, 8, then multiples of 8 up to 64, of 16 up to 128, and so on. Mixed steps have
 * 8, 32, 64 and 128: the most for the thin product, and for each number of tiles of the pipelined one. */
int32_t cuda_bucket_rows(const struct cuda_backend *cuda, int32_t rows, bool is_mixed)
{
    int32_t largest = largest_bucket(cuda, is_mixed);
    int32_t power = 1;
    while (power < rows)
        power *= 2;
    int32_t multiple = !is_mixed ? MIN(power, MAX(power / 8, 8)) : rows <= 8 ? 8 : MAX(power, 32);
    return rows > largest ? 0 : MIN(ROUND_UP(rows, multiple), largest);
}

int32_t cuda_any_bucket_rows(const struct cuda_backend *cuda, int32_t rows)
{
    int32_t decoding = cuda_bucket_rows(cuda, rows, false);
    int32_t mixed = cuda_bucket_rows(cuda, rows, true);
    return decoding > 0 && mixed > 0 ? MIN(decoding, mixed) : MAX(decoding, mixed);
}

/* A forward-only task has no decoding steps. */
bool cuda_uses_graphs(const struct cuda_backend *cuda)
{
    return !cuda->options.compute.enforce_eager && !cuda->through_host && cuda->options.max_vectors == 0 &&
           !(cuda->settled & VARIANT_BIT(VARIANT_GRAPHS));
}

enum variant cuda_graph_suspect(const struct cuda_backend *cuda, enum variant otherwise)
{
    return cuda->can_overlap && !(cuda->settled & VARIANT_BIT(VARIANT_OVERLAP)) ? VARIANT_OVERLAP : otherwise;
}

cudaGraphExec_t cuda_capture(struct cuda_backend *cuda, enqueue_function enqueue, void *context,
                             struct error *refusal)
{
    if (cuda->failed)
        return NULL;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    /* In the global mode, NCCL's own threads could not allocate meanwhile. */
    CUDA_TRY(cuda, cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeThreadLocal));
    if (!cuda->failed) {
        cuda->recording = true;
        enqueue(cuda, context);
        cuda->recording = false;
        cuda_check(cuda, cudaStreamEndCapture(cuda->stream, &graph), "capturing a graph");
    }
    CUDA_TRY(cuda, cudaGraphInstantiate(&executable, graph, 0));
    CUDA_TRY(cuda, cudaGraphUpload(executable, cuda->stream));
    if (graph)
        cudaGraphDestroy(graph);
    if (!cuda->failed)
        return executable;
    if (executable)
        cudaGraphExecDestroy(executable);
    cuda_forgive(cuda, refusal);
    return NULL;
}

void cuda_graphs_stop(struct cuda_backend *cuda)
{
    struct step_graphs *graphs = &cuda->graphs;
    for (int32_t rows = 0; graphs->recorded && rows <= LARGEST_BUCKET; rows++) {
        for (int kind = 0; kind < 4; kind++) {
            if (graphs->recorded[rows][kind / 2][kind % 2])
                cudaGraphExecDestroy(graphs->recorded[rows][kind / 2][kind % 2]);
        }
    }
    free(graphs->recorded);
    free(graphs->transfers.items);
    *graphs = (struct step_graphs){0};
}

struct step_bucket cuda_bucket_of_step(const struct cuda_backend *cuda, const struct batch *batch,
                                       forward_function forward, const void *model)
{
    if (forward != cuda->graphs.forward || model != cuda->graphs.model || batch->row_count == 0)
        return (struct step_bucket){0};
    bool is_mixed = batch->row_count != batch->run_count;
    return (struct step_bucket){cuda_bucket_rows(cuda, batch->row_count, is_mixed), is_mixed};
}

void cuda_note_transfer(struct cuda_backend *cuda, struct stage_transfer transfer)
{
    CHECK(transfer.bytes % (size_t)cuda->step.batch.row_count == 0);
    transfer.bytes /= (size_t)cuda->step.batch.row_count;
    ARRAY_PUSH(&cuda->graphs.transfers, transfer);
}

/* Padding does not travel. What lies in its rows reaches no KV page and no draw. */
static void transfer_rows(struct cuda_backend *cuda, int32_t rows, bool sends)
{
    for (size_t i = 0; i < cuda->graphs.transfers.count; i++) {
        struct stage_transfer transfer = cuda->graphs.transfers.items[i];
        transfer.bytes *= (size_t)rows;
        if (transfer.is_send == sends)
            cuda_transfer(cuda, transfer);
    }
}

void cuda_replay(struct cuda_backend *cuda, const struct batch *batch, struct step_bucket bucket)
{
    struct batch draws = cuda->step.batch;
    draws.draw_count = batch->draw_count;
    transfer_rows(cuda, batch->row_count, false);
    CUDA_TRY(cuda,
             cudaGraphLaunch(cuda->graphs.recorded[bucket.rows][bucket.is_mixed][batch->adapters != NULL],
                             cuda->stream));
    transfer_rows(cuda, batch->row_count, true);
    if (cuda->graphs.logits)
        cuda_sample(&cuda->base, &draws, cuda->graphs.logits);
}

static void enqueue_forward(struct cuda_backend *cuda, void *unused)
{
    (void)unused;
    cuda->graphs.transfers.count = 0;
    cuda->graphs.forward(cuda->graphs.model, &cuda->step.batch);
}

static void record_bucket(struct cuda_backend *cuda, struct step_bucket bucket, bool adapted)
{
    struct batch padding = {.adapters = adapted ? base_model_slots : NULL};
    struct error refusal = {""};
    cuda_pack_step(cuda, &padding, bucket, cuda->buffers[0].input);
    cuda->graphs.recorded[bucket.rows][bucket.is_mixed][adapted] =
        cuda_capture(cuda, enqueue_forward, NULL, &refusal);
    if (refusal.message[0])
        cuda_replace(cuda, cuda_graph_suspect(cuda, VARIANT_GRAPHS), "%s", refusal.message);
    cuda->options.collectives->note_progress();
}

enum {
    COMPARED_LOGPROBS = 20
};

/* Whether the eager step's likeliest token is about as likely in the replay. */
static bool is_alike(const struct sample *eager, const struct sample *replayed, float tolerance)
{
    if (eager->top_count == 0)
        return replayed->top_count == 0; /* the weights give no finite logit */
    for (int32_t i = 0; i < replayed->top_count; i++)
        if (replayed->top[i].token == eager->chosen.token)
            return fabsf(replayed->top[i].logprob - eager->chosen.logprob) <= tolerance;
    return false;
}

/* The replay goes first, so that it cannot pass on what the eager step has left in memory. A mixed step is
 * one run, with a draw for each row. No run has a state slot, and a stage may have no KV pool. */
static void compare_step(struct cuda_backend *cuda, int32_t position, bool is_mixed, bool adapted)
{
    int32_t tables = cuda_page_tables(cuda);
    int32_t pages = cuda->pools.count > 0 ? cuda->pools.items[cuda->pools.count - 1]->pages : INT32_MAX;
    if (cuda->sparses.count > 0)
        pages = tables; /* caches of entries are not the back end's, and may have no more */
    int32_t rows = MIN(MIN(largest_bucket(cuda, false), pages / tables), COMPARED_ROWS);
    int32_t tokens[COMPARED_ROWS];
    int32_t positions[COMPARED_ROWS];
    int32_t kv_rows[MAX_PAGE_TABLES * COMPARED_ROWS];
    int32_t page_shifts[MAX_PAGE_TABLES * COMPARED_ROWS];
    int32_t counting[MAX_PAGE_TABLES * COMPARED_ROWS];
    struct batch_run runs[COMPARED_ROWS];
    struct batch_draw draws[COMPARED_ROWS];
    for (int32_t row = 0; row < rows; row++) {
        tokens[row] = (int32_t)(random_at((uint64_t)position, (uint64_t)row) %
                                (uint64_t)MAX(cuda->options.vocabulary[0].count, 1));
        positions[row] = is_mixed ? position + row : position;
        runs[row] = (struct batch_run){row, is_mixed ? rows : 1, position, row};
        draws[row] = (struct batch_draw){{.top_p = 1, .logprobs = COMPARED_LOGPROBS}, .slot = row};
    }
    for (int32_t page = 0; page < tables * rows; page++) {
        counting[page] = page;
        page_shifts[page] = page / rows * rows;
        kv_rows[page] = is_mixed ? page_shifts[page] * KV_PAGE_TOKENS + position + page % rows
                                 : page * KV_PAGE_TOKENS + position;
    }
    struct batch batch = {
        rows,     is_mixed ? 1 : rows, tables * rows, rows, tokens, positions, kv_rows, runs, counting,
        counting, .draws = draws};
    batch.page_shifts = tables > 1 ? page_shifts : NULL;
    batch.adapters = batch.draw_adapters = adapted ? base_model_slots : NULL;

    struct sample replayed[COMPARED_ROWS] = {0};
    struct sample eager[COMPARED_ROWS];
    struct token_logprob replayed_lists[COMPARED_ROWS][COMPARED_LOGPROBS];
    cuda_run_now(cuda, &batch, true, eager);
    for (int32_t row = 0; !cuda->failed && cuda->graphs.logits && row < rows; row++) {
        replayed[row].top = replayed_lists[row];
        sample_copy(&replayed[row], &eager[row]);
    }
    cuda_run_now(cuda, &batch, false, eager);
    float tolerance = cuda->options.collectives->count > 1 ? SUMMED_TOLERANCE : 0;
    for (int32_t row = 0; !cuda->failed && cuda->graphs.logits && row < rows; row++) {
        if (!is_alike(&eager[row], &replayed[row], tolerance))
            cuda_replace(cuda, cuda_graph_suspect(cuda, VARIANT_GRAPHS),
                         "a replay gave token %d with a logprob of %g, where the eager step gives %d with %g",
                         replayed[row].chosen.token, replayed[row].chosen.logprob, eager[row].chosen.token,
                         eager[row].chosen.logprob);
    }
}

static void record_all(struct cuda_backend *cuda, forward_function forward, void *model)
{
    cuda->graphs = (struct step_graphs){.forward = forward, .model = model};
    cuda->graphs.recorded = memory_new(LARGEST_BUCKET + 1, sizeof *cuda->graphs.recorded);
    for (int kind = 0; kind < (cuda->options.max_lora_rank > 0 ? 4 : 2); kind++) {
        struct step_bucket bucket = {.is_mixed = kind % 2};
        while ((bucket.rows = cuda_bucket_rows(cuda, bucket.rows + 1, bucket.is_mixed)) > 0 &&
               cuda_may_use(cuda, cuda_graph_suspect(cuda, VARIANT_GRAPHS)))
            record_bucket(cuda, bucket, kind / 2);
    }
}

/* Each step has other inputs than the one before, which a graph must not have kept. */
static void compare_steps(struct cuda_backend *cuda)
{
    double started = clock_seconds();
    compare_step(cuda, 0, false, false);
    compare_step(cuda, 1, false, false);
    compare_step(cuda, 2, true, false);
    if (cuda->options.max_lora_rank > 0)
        compare_step(cuda, 1, false, true);
    cuda_note_check(cuda, "a replayed graph", started);
}

bool cuda_record(struct backend *backend, forward_function forward, void *model, struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    /* Settling on a replacement ends the graphs, and starts NCCL anew, whose peers must then connect again.
     */
    for (bool again = false; cuda_uses_graphs(cuda) && !cuda->graphs.recorded && !cuda->failed;
         again = true) {
        if (again)
            cuda_warm_up(cuda, forward, model);
        record_all(cuda, forward, model);
        cuda_settle_variants(cuda);
        if (cuda->checking && !cuda->failed && cuda->graphs.recorded) {
            compare_steps(cuda);
            cuda_settle_variants(cuda);
        }
    }
    return cuda_report(cuda, error);
}
