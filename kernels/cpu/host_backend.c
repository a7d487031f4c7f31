#include "kernels/cpu/host_backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/machine.h"
#include "kernels/exact.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#endif

#define CACHE_LINE ((size_t)64)
#define HUGE_PAGE (2 * MIB)
/* Small blocks are carved from mappings of this size, so that they share huge pages. */
#define MAPPING_BYTES (32 * MIB)

void host_backend_init(struct host_backend *host, const struct backend_options *options)
{
    const struct collectives *collectives = options->collectives;
    host->options = *options;
    host->options.vocabulary =
        memory_duplicate(options->vocabulary, (size_t)collectives->count, sizeof(struct range));
    host->vocabulary = options->vocabulary[collectives->rank];
    host->last_sampled = memory_new((size_t)options->max_slots, sizeof *host->last_sampled);
    if (options->compute.deterministic)
        host->grid_units =
            memory_new(backend_largest_sum(options) + (size_t)options->max_rows * options->max_lora_rank,
                       sizeof(double));
    host->tallies = memory_new((size_t)options->max_slots * host->vocabulary.count, sizeof *host->tallies);
    host->samples = memory_new((size_t)backend_most_draws(options), sizeof *host->samples);
    host->lists =
        memory_new((size_t)backend_most_draws(options) * backend_longest_list(options), sizeof *host->lists);

    uint64_t share = collectives->host_memory ? collectives->host_memory : machine_memory_available();
    uint64_t addresses = machine_address_space_available();
    host->budget = MIN(share, addresses);

    struct backend *base = &host->base;
    snprintf(base->device, sizeof base->device, "cpu");
    base->host_memory = true;
    base->takes_integer_weights = true;
    base->max_steps = 1;
    /* Widening to float32 is exact and the kernels do it anyway, so only a request for 16 bits converts. */
    bool as_stored = options->compute.dtype == DTYPE_AUTO || options->compute.dtype == DTYPE_FLOAT32;
    base->weight_dtype = as_stored ? options->checkpoint_dtype : options->compute.dtype;
    base->activation_dtype = DTYPE_FLOAT32;
    base->kv_dtype = compute_kv_dtype(
        &options->compute, options->compute.dtype == DTYPE_FLOAT32 ? DTYPE_FLOAT32 : DTYPE_FLOAT16);
}

void host_backend_destroy(struct backend *backend)
{
    struct host_backend *host = (struct host_backend *)backend;
    for (size_t i = 0; i < host->mappings.count; i++) {
        ASAN_UNPOISON_MEMORY_REGION(host->mappings.items[i].start, host->mappings.items[i].bytes);
        munmap(host->mappings.items[i].start, host->mappings.items[i].bytes);
    }
    free(host->mappings.items);
    free((void *)host->options.vocabulary);
    free(host->grid_units);
    free(host->last_sampled);
    free(host->tallies);
    free(host->samples);
    free(host->lists);
    free(host);
}

static char *map_huge(struct host_backend *host, size_t bytes)
{
    struct mapping mapping = {.bytes = bytes + HUGE_PAGE};
    mapping.start =
        mmap(NULL, mapping.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping.start == MAP_FAILED) /* NOLINT(performance-no-int-to-ptr): how mmap reports failure */
        return NULL;
    madvise(mapping.start, mapping.bytes, MADV_HUGEPAGE);
    ARRAY_PUSH(&host->mappings, mapping);
    return mapping.start + (HUGE_PAGE - (uintptr_t)mapping.start % HUGE_PAGE) % HUGE_PAGE;
}

void *host_backend_allocate(struct backend *backend, size_t bytes)
{
    struct host_backend *host = (struct host_backend *)backend;
    size_t taken = ROUND_UP(bytes, CACHE_LINE) + CACHE_LINE; /* the gap lets a sanitizer see an overrun */
    if (host->allocated + taken > host->budget)
        return NULL;

    char *block;
    if (taken > MAPPING_BYTES / 4) {
        block = map_huge(host, taken);
    } else {
        if (taken > host->next_room) {
            host->next = map_huge(host, MAPPING_BYTES);
            host->next_room = host->next ? MAPPING_BYTES : 0;
        }
        block = host->next;
        if (block) {
            host->next += taken;
            host->next_room -= taken;
        }
    }
    if (block) {
        host->allocated += taken;
        ASAN_POISON_MEMORY_REGION(block + bytes, taken - bytes);
    }
    return block;
}

void *host_backend_reserve(struct backend *backend, size_t bytes)
{
    return map_huge((struct host_backend *)backend, bytes);
}

uint64_t host_backend_memory_available(struct backend *backend)
{
    struct host_backend *host = (struct host_backend *)backend;
    return host->budget - host->allocated;
}

void host_backend_copy(struct backend *backend, void *target, const void *source, size_t bytes)
{
    (void)backend;
    memcpy(target, source, bytes);
}

bool host_backend_prepare(struct backend *backend, forward_function forward, void *model, struct error *error)
{
    (void)backend, (void)forward, (void)model, (void)error;
    return true; /* a host has nothing to warm up */
}

void host_backend_submit(struct backend *backend, const struct batch *batch, forward_function forward,
                         void *model)
{
    ((struct host_backend *)backend)->sample_count = batch->draw_count;
    forward(model, batch);
}

enum step_state host_backend_collect(struct backend *backend, bool wait, struct sample *samples,
                                     struct error *error)
{
    (void)wait, (void)error;
    const struct host_backend *host = (const struct host_backend *)backend;
    for (int32_t i = 0; i < host->sample_count; i++)
        samples[i] = host->samples[i];
    return STEP_DONE;
}

void host_backend_send(struct backend *backend, const void *data, size_t bytes)
{
    struct collectives *stage = ((struct host_backend *)backend)->options.collectives;
    stage->send(stage, data, bytes);
}

void host_backend_receive(struct backend *backend, void *data, size_t bytes)
{
    struct collectives *stage = ((struct host_backend *)backend)->options.collectives;
    stage->receive(stage, data, bytes);
}

struct mixture *host_backend_mixture_create(struct backend *backend, struct expert_routing routing,
                                            const struct weight *router, const struct expert *experts)
{
    size_t bytes = (size_t)routing.experts * sizeof *experts;
    struct mixture *mixture = host_backend_allocate(backend, sizeof *mixture + bytes);
    if (mixture)
        *mixture = (struct mixture){routing, router, memcpy(mixture + 1, experts, bytes)};
    return mixture;
}

static void select_rows(size_t hidden, const int32_t *indexes, int32_t count, const float *in, float *out)
{
    for (int32_t i = 0; i < count; i++)
        memcpy(out + i * hidden, in + indexes[i] * hidden, hidden * sizeof *out);
}

void host_backend_embed_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                                 const float *table, int32_t first_id, float *partial)
{
    (void)backend;
    size_t hidden = (size_t)width;
    for (int32_t row = 0; row < batch->row_count; row++)
        if (batch->tokens[row] >= first_id)
            memcpy(partial + row * hidden, table + (batch->tokens[row] - first_id) * hidden,
                   hidden * sizeof *partial);
}

void host_backend_add_supplied(struct backend *backend, const struct batch *batch, int32_t width,
                               const float *table, int32_t first_id, float *partial)
{
    (void)backend;
    size_t hidden = (size_t)width;
    for (int32_t row = 0; row < batch->row_count; row++)
        for (size_t i = 0; batch->tokens[row] >= first_id && i < hidden; i++)
            partial[row * hidden + i] += table[(batch->tokens[row] - first_id) * hidden + i];
}

void host_backend_sum_over_shards(struct backend *backend, int32_t rows, int32_t width, float *values)
{
    struct collectives *stage = ((struct host_backend *)backend)->options.collectives;
    stage->all_reduce(stage, values, (size_t)rows * width);
}

void host_backend_embed_positions(struct backend *backend, const struct batch *batch, int32_t width,
                                  const float *table, float *residual)
{
    (void)backend;
    select_rows((size_t)width, batch->positions, batch->row_count, table, residual);
}

void host_backend_select_draw_rows(struct backend *backend, const struct batch *batch, int32_t width,
                                   const void *in, void *out)
{
    (void)backend;
    select_rows((size_t)width, batch->draw_rows, batch->draw_count, in, out);
}

int32_t host_backend_embedding_row(const struct host_backend *host, int32_t token)
{
    int32_t row = host_backend_token(host, token) - host->vocabulary.first;
    return row >= 0 && row < host->vocabulary.count ? row : -1;
}

void host_backend_sum_exactly(struct host_backend *host, size_t count, size_t more, float *out)
{
    struct collectives *collectives = host->options.collectives;
    collectives->all_reduce_exact(collectives, host->grid_units, count + more);
    if (collectives->rank > 0) {
        memset(out, 0, count * sizeof *out);
        return;
    }
    for (size_t i = 0; i < count; i++)
        out[i] = (float)(host->grid_units[i] * EXACT_GRID);
}

void host_backend_sum_nothing(struct host_backend *host, size_t count, float *out)
{
    memset(out, 0, count * sizeof *out);
    if (!host->grid_units)
        return;
    memset(host->grid_units, 0, count * sizeof *host->grid_units);
    host_backend_sum_exactly(host, count, 0, out);
}

void host_backend_copy_pages(char *pages, size_t page_bytes, size_t layer_bytes, int32_t layers,
                             const struct page_copy *copies, int32_t count)
{
    for (int32_t layer = 0; layer < layers; layer++, pages += layer_bytes)
        for (int32_t i = 0; i < count; i++)
            memcpy(pages + copies[i].target * page_bytes, pages + copies[i].source * page_bytes, page_bytes);
}

tally_t *host_backend_tallies(const struct host_backend *host, int32_t slot)
{
    return host->tallies + (size_t)slot * host->vocabulary.count;
}

void host_backend_start_samples(struct host_backend *host, const struct batch *batch)
{
    int32_t longest = draws_longest_list(batch->draws, batch->draw_count);
    CHECK(longest <= backend_longest_list(&host->options));
    for (int32_t i = 0; i < batch->draw_count; i++)
        host->samples[i] =
            (struct sample){.chosen.token = SAMPLE_NOT_A_NUMBER, .top = host->lists + (size_t)i * longest};
    for (const struct batch_draw *draw = batch->draws; draw < batch->draws + batch->draw_count; draw++)
        if (draw->history)
            tally_history(host_backend_tallies(host, draw->slot), host->vocabulary, draw);
}

void host_backend_keep_samples(struct host_backend *host, const struct batch *batch)
{
    for (int32_t i = 0; i < batch->draw_count; i++) {
        const struct batch_draw *draw = &batch->draws[i];
        int32_t token = host->samples[i].chosen.token;
        if (!draw_is_accepted(draw, &host->samples[i]))
            continue;
        if (!draw->is_given)
            host->last_sampled[draw->slot] = MAX(token, 0);
        if (draw_is_penalized(draw))
            tally_output(host_backend_tallies(host, draw->slot), host->vocabulary, token);
    }
}

int32_t host_backend_widest_vocabulary(const struct host_backend *host)
{
    int32_t widest = 0;
    for (int32_t rank = 0; rank < host->options.collectives->count; rank++)
        widest = MAX(widest, host->options.vocabulary[rank].count);
    return widest;
}
