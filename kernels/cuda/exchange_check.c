/* The check of what shards exchange. A kernel writes terms that change with every call, the exchange follows
 * at once, and another kernel counts the values that are wrong. The host waits only at the end of a round, so
 * a collective that does not wait for the kernel before it has its chance to show. */
#include "base/clock.h"
#include "comm/nccl/group.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/check_kernels.h"

enum {
    START_ROUNDS = 4,
    CALLS_PER_SIZE = 2, /* in a round */
    GATHERED_VALUES = 64,
};

struct exchange_trial {
    struct exchange_state *state;
    float *values;
    size_t sizes[3]; /* of the sums: one row, a batch of decoding rows, and a prompt */
    uint32_t most_nanoseconds;
    uint32_t rounds_done;
    cudaGraphExec_t graph; /* of `enqueue_graphed_calls`, while there is one */
};

static void write_terms(struct cuda_backend *cuda, struct terms_arguments terms, int32_t shard)
{
    terms.shards = (struct range){shard, 1};
    CUDA_TRY(cuda, launch_write_terms(&terms, cuda_queue(cuda)));
}

static void count_wrong(struct cuda_backend *cuda, struct terms_arguments terms, struct range shards)
{
    terms.shards = shards;
    CUDA_TRY(cuda, launch_count_wrong(&terms, cuda_queue(cuda)));
}

static struct terms_arguments terms_of(const struct exchange_trial *trial, size_t count, uint32_t call)
{
    return (struct terms_arguments){trial->state,  trial->values,
                                    DTYPE_FLOAT32, (int64_t)count,
                                    call,          .most_nanoseconds = trial->most_nanoseconds};
}

static void enqueue_sums(struct cuda_backend *cuda, void *context)
{
    const struct exchange_trial *trial = context;
    const struct collectives *shards = cuda->options.collectives;
    for (uint32_t call = 0; call < CALLS_PER_SIZE * COUNT_OF(trial->sizes); call++) {
        size_t count = trial->sizes[call / CALLS_PER_SIZE];
        struct terms_arguments terms = terms_of(trial, count, call);
        write_terms(cuda, terms, shards->rank);
        /* A norm reads a sum where it lands, in any type. `sum_over_shards` brings it back as float32. */
        if (call % CALLS_PER_SIZE == 0)
            terms.values = (void *)cuda_sum_shards(cuda, trial->values, count, &terms.dtype);
        else
            cuda_sum_over_shards(&cuda->base, 1, (int32_t)count, trial->values);
        count_wrong(cuda, terms, (struct range){0, shards->count});
    }
}

static void enqueue_scattered_sum(struct cuda_backend *cuda, void *context)
{
    const struct exchange_trial *trial = context;
    const struct collectives *shards = cuda->options.collectives;
    if (!cuda_scatters_sums(cuda, cuda->options.max_rows))
        return;
    size_t piece = trial->sizes[2] / (size_t)shards->count;
    struct terms_arguments terms = terms_of(trial, trial->sizes[2], 0);
    write_terms(cuda, terms, shards->rank);
    terms.dtype = cuda_scatter_sum(cuda, trial->values, trial->sizes[2], piece);
    terms.count = (int64_t)piece;
    terms.first = terms.count * shards->rank;
    count_wrong(cuda, terms, (struct range){0, shards->count});
}

static void enqueue_gather(struct cuda_backend *cuda, const struct exchange_trial *trial)
{
    const struct collectives *shards = cuda->options.collectives;
    size_t count = MIN(trial->sizes[2] / ((size_t)shards->count + 1), (size_t)GATHERED_VALUES);
    struct terms_arguments terms = terms_of(trial, count, 0);
    terms.values = trial->values + count * (size_t)shards->rank;
    write_terms(cuda, terms, shards->rank);
    cuda_gather_shards(cuda, trial->values, count * sizeof(float));
    for (int32_t rank = 0; rank < shards->count; rank++) {
        terms.values = trial->values + count * (size_t)rank;
        count_wrong(cuda, terms, (struct range){rank, 1});
    }
}

/* An all-gather, and then an all-to-all in which each member gets its own terms back from every other. */
static void enqueue_team_exchange(struct cuda_backend *cuda, const struct exchange_trial *trial)
{
    const struct collectives *members = cuda->options.collectives->team;
    if (cuda->options.team_shards <= 1)
        return;
    size_t count = MIN(trial->sizes[2] / (2 * (size_t)members->count), (size_t)GATHERED_VALUES);
    float *received = trial->values + count * (size_t)members->count;
    struct terms_arguments terms = terms_of(trial, count, 1);
    size_t starts[MAX_TEAM_SHARDS + 1] = {0};
    for (size_t member = 0; member <= (size_t)members->count; member++)
        starts[member] = member * count * sizeof(float);
    terms.values = trial->values + count * (size_t)members->rank;
    write_terms(cuda, terms, members->rank);
    cuda_team_gather(cuda, trial->values, starts[1]);
    cuda_team_deal(cuda, trial->values, starts, received);
    for (int32_t member = 0; member < members->count; member++) {
        terms.values = received + count * (size_t)member;
        count_wrong(cuda, terms, (struct range){members->rank, 1});
    }
}

/* These are all that a step's graph holds. */
static void enqueue_graphed_calls(struct cuda_backend *cuda, void *trial)
{
    enqueue_sums(cuda, trial);
    enqueue_team_exchange(cuda, trial);
}

static void enqueue_hand_over(struct cuda_backend *cuda, const struct exchange_trial *trial)
{
    const struct collectives *shards = cuda->options.collectives;
    struct terms_arguments terms = terms_of(trial, trial->sizes[1], (uint32_t)shards->rank);
    size_t bytes = trial->sizes[1] * sizeof(float);
    if (shards->stage > 0) {
        cuda_transfer(cuda, (struct stage_transfer){trial->values, bytes, .is_send = false});
        count_wrong(cuda, terms, (struct range){shards->stage - 1, 1});
    }
    if (shards->stage < shards->stage_count - 1) {
        write_terms(cuda, terms, shards->stage);
        cuda_transfer(cuda, (struct stage_transfer){trial->values, bytes, .is_send = true});
    }
}

static void enqueue_gather_and_hand_over(struct cuda_backend *cuda, void *trial)
{
    enqueue_gather(cuda, trial);
    enqueue_team_exchange(cuda, trial);
    enqueue_hand_over(cuda, trial);
}

static void enqueue_graph(struct cuda_backend *cuda, void *trial)
{
    CUDA_TRY(cuda, cudaGraphLaunch(((struct exchange_trial *)trial)->graph, cuda->stream));
}

/* Returns how many values were wrong. */
static uint64_t run_rounds(struct cuda_backend *cuda, struct exchange_trial *trial, int32_t rounds,
                           enqueue_function enqueue)
{
    uint64_t wrong = 0;
    for (int32_t round = 0; round < rounds; round++) {
        struct exchange_state state = {.round = trial->rounds_done++};
        cuda_upload(&cuda->base, trial->state, &state, sizeof state);
        enqueue(cuda, trial);
        cuda_download(&cuda->base, &state, trial->state, sizeof state);
        wrong += state.wrong;
    }
    return wrong;
}

/* The first fault that a shard finds. */
struct exchange_fault {
    enum variant suspect; /* VARIANT_COUNT for none */
    struct error what;
};

/* Collective, so that all shards stop at the same point. */
static bool is_found_anywhere(struct cuda_backend *cuda, const struct exchange_fault *fault)
{
    struct collectives *job = collectives_job(cuda->options.collectives);
    float finders = cuda->failed || fault->suspect != VARIANT_COUNT;
    job->all_reduce(job, &finders, 1);
    return finders > 0;
}

static void blame(struct exchange_fault *fault, enum variant suspect, uint64_t wrong, const char *where)
{
    if (wrong == 0 || fault->suspect != VARIANT_COUNT)
        return;
    fault->suspect = suspect;
    error_format(&fault->what, "%llu values were wrong after %s", (unsigned long long)wrong, where);
}

static void try_replays(struct cuda_backend *cuda, struct exchange_trial *trial, int32_t rounds,
                        struct exchange_fault *fault)
{
    trial->graph = cuda_capture(cuda, enqueue_graphed_calls, trial, &fault->what);
    fault->suspect = trial->graph ? VARIANT_COUNT : cuda_graph_suspect(cuda, VARIANT_GRAPHS);
    if (!is_found_anywhere(cuda, fault))
        blame(fault, cuda_graph_suspect(cuda, cuda->has_window ? VARIANT_WINDOW_SUM : VARIANT_GRAPHS),
              run_rounds(cuda, trial, rounds, enqueue_graph), "all-reduces in a graph");
    if (trial->graph)
        cudaGraphExecDestroy(trial->graph);
}

/* Collective. */
static struct exchange_fault try_exchange(struct cuda_backend *cuda, int32_t rounds,
                                          uint32_t most_nanoseconds)
{
    size_t largest = MIN(backend_largest_sum(&cuda->options), (size_t)2 * CUDA_NARROW_SUM_COUNT);
    size_t row = MIN((size_t)cuda->options.max_hidden_size, largest);
    struct exchange_trial trial = {.sizes = {row, MIN(8 * row, largest), largest},
                                   .most_nanoseconds = most_nanoseconds};
    struct exchange_fault fault = {.suspect = VARIANT_COUNT};
    struct growing_scratch scratch = {0};
    if (!cuda_grow(cuda, &scratch, ROUND_UP(largest, 8) * sizeof(float) + sizeof *trial.state))
        cuda_fail(cuda, "no room to check the all-reduce; free the GPU");
    if (!is_found_anywhere(cuda, &fault)) {
        trial.values = scratch.data;
        trial.state = (struct exchange_state *)(trial.values + ROUND_UP(largest, 8));
        blame(&fault, cuda->has_window ? VARIANT_WINDOW_SUM : VARIANT_NCCL,
              run_rounds(cuda, &trial, rounds, enqueue_sums), "all-reduces");
        blame(&fault, VARIANT_NCCL, run_rounds(cuda, &trial, rounds, enqueue_gather_and_hand_over),
              "all-gathers and sends");
        blame(&fault, VARIANT_SCATTERED_SUM, run_rounds(cuda, &trial, rounds, enqueue_scattered_sum),
              "reduce-scatters");
    }
    if (!is_found_anywhere(cuda, &fault) && cuda_uses_graphs(cuda))
        try_replays(cuda, &trial, rounds, &fault);
    cuda_release(cuda, &scratch);
    return fault;
}

void cuda_check_exchange(struct cuda_backend *cuda)
{
    if (collectives_job(cuda->options.collectives)->count == 1)
        return;
    double started = clock_seconds();
    do {
        struct exchange_fault fault = try_exchange(cuda, START_ROUNDS, 0);
        if (fault.suspect != VARIANT_COUNT && cuda->through_host)
            cuda_fail(cuda,
                      "the start-up check of the exchange failed, and there is no plainer variant: "
                      "%s; " CUDA_REPORT_HINT,
                      fault.what.message);
        else if (fault.suspect != VARIANT_COUNT)
            cuda_replace(cuda, fault.suspect, "%s", fault.what.message);
    } while (cuda_settle_variants(cuda));
    cuda_note_check(cuda, "the exchange between shards", started);
}

bool cuda_stress_exchange(struct backend *backend, int32_t sums, uint32_t most_nanoseconds,
                          struct error *error)
{
    struct cuda_backend *cuda = cuda_of(backend);
    int32_t per_round = CALLS_PER_SIZE * COUNT_OF((struct exchange_trial){0}.sizes);
    struct exchange_fault fault = try_exchange(cuda, DIVIDE_UP(sums, per_round), most_nanoseconds);
    if (fault.suspect != VARIANT_COUNT)
        cuda_fail(cuda, "%s", fault.what.message);
    return cuda_report(cuda, error);
}
