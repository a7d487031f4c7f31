/* Cuts a step's runs into the work lists of the attention kernels. Runs of one row go to the decode kernel,
 * and others in tiles to the prefill kernel. In each list, long contexts are split until its blocks fill the
 * GPU. The kind of a team has such lists for each band of rows. */
#include "kernels/cuda/backend.h"

struct split_rule {
    int32_t blocks_per_multiprocessor; /* that run at once */
    int32_t least_pages;               /* merging smaller shares costs more than it saves */
};

static const struct split_rule PREFILL_RULE = {2, 16};
static const struct split_rule DECODE_RULE = {3, 8};

/* One of the two lists, while it is written. */
struct part_list {
    const struct split_rule *rule;
    struct attention_part *parts; /* NULL while they are only counted */
    int32_t count;
    int64_t pages; /* that all its rows see, tile by tile */
};

struct planner {
    const struct cuda_backend *cuda;
    const struct attention_kind *kind;
    struct range rows; /* a band, from whose start the lists count rows */
    struct part_list tiles, decodes;
    struct attention_merge *merges;
    int32_t merge_count;
    int32_t partials;
};

/* It sums in an order that depends on the other runs. */
static bool splits(const struct cuda_backend *cuda)
{
    return !cuda->options.compute.deterministic && cuda_may_use(cuda, VARIANT_SPLIT_ATTENTION);
}

/* About how many parts fill the GPU. Splitting adds at most so many to a list, and at most twice so many have
 * partial results. */
static int32_t part_target(const struct cuda_backend *cuda, const struct split_rule *rule,
                           const struct attention_kind *kind)
{
    int32_t heads = kind->shape.heads.queries.count;
    int32_t blocks = rule->blocks_per_multiprocessor;
    if (kind->latent) /* whose blocks are larger */
        blocks = rule == &DECODE_RULE && heads <= LATENT_FEW_HEADS ? 2 : 1;
    int32_t slices = kind->latent ? latent_slices(heads) : attention_slices(kind->shape.heads);
    return MAX(blocks * cuda->properties.multiProcessorCount / MAX(slices, 1), 1);
}

static int32_t tile_rows(const struct cuda_backend *cuda, const struct attention_kind *kind)
{
    if (!cuda_uses_prefill_kernel(cuda, kind))
        return 1;
    return kind->latent ? LATENT_TILE_QUERIES / latent_slice_heads(kind->shape.heads.queries.count)
                        : attention_tile_rows(kind->shape.heads);
}

size_t cuda_most_partials(const struct cuda_backend *cuda, const struct attention_kind *kind)
{
    size_t rows = (size_t)MIN(tile_rows(cuda, kind), cuda->options.max_rows);
    return 2 * (rows * (size_t)part_target(cuda, &PREFILL_RULE, kind) +
                (size_t)part_target(cuda, &DECODE_RULE, kind));
}

struct attention_counts cuda_most_attention_work(const struct cuda_backend *cuda, bool is_of_team)
{
    if (is_of_team && cuda->options.team_shards <= 1)
        return (struct attention_counts){0};
    int32_t rows =
        cuda->options.max_rows * (is_of_team ? 2 : 1); /* the last band's lists are as long as any */
    int32_t bands = is_of_team ? DIVIDE_UP(cuda->options.max_rows, TEAM_LEAST_BAND_ROWS) : 1;
    int32_t count = bands * cuda->properties.multiProcessorCount;
    return (struct attention_counts){.tiles = rows + PREFILL_RULE.blocks_per_multiprocessor * count,
                                     .decodes = (is_of_team ? rows : cuda->options.max_slots) +
                                                DECODE_RULE.blocks_per_multiprocessor * count,
                                     .merges = rows};
}

static struct attention_counts work_of_band(const struct cuda_backend *cuda,
                                            const struct attention_kind *kind, struct step_bucket bucket)
{
    int32_t runs = MIN(bucket.rows, cuda->options.max_slots);
    bool decodes = cuda_uses_decode_kernel(cuda, kind);
    struct attention_counts most = {.tiles = decodes ? 0 : runs, .decodes = decodes ? runs : 0};
    if (bucket.is_mixed)
        most.tiles = MIN((decodes ? MIN(runs, bucket.rows / 2) : runs) + bucket.rows / tile_rows(cuda, kind),
                         bucket.rows);
    if (!splits(cuda))
        return most;
    int32_t more_tiles =
        most.tiles > 0 && cuda_uses_prefill_kernel(cuda, kind) ? part_target(cuda, &PREFILL_RULE, kind) : 0;
    int32_t more_decodes = decodes ? part_target(cuda, &DECODE_RULE, kind) : 0;
    return (struct attention_counts){most.tiles + more_tiles, most.decodes + more_decodes,
                                     .merges =
                                         MIN(bucket.rows, more_tiles * tile_rows(cuda, kind) + more_decodes)};
}

static int32_t band_rows(const struct cuda_backend *cuda, const struct attention_kind *kind)
{
    return kind->is_of_team ? kind->exchange.band_rows : cuda->options.max_rows;
}

struct attention_counts cuda_attention_work_of_bucket(const struct cuda_backend *cuda,
                                                      const struct attention_kind *kind,
                                                      struct step_bucket bucket)
{
    if (kind->of_team)
        return (struct attention_counts){0}; /* no run in a graph is gathered */
    int32_t rows = band_rows(cuda, kind);
    struct attention_counts most =
        work_of_band(cuda, kind, (struct step_bucket){MIN(bucket.rows, rows), bucket.is_mixed});
    most.bands = DIVIDE_UP(bucket.rows, rows);
    return most;
}

static int32_t pages_seen(const struct attention_kind *kind, struct batch_run run)
{
    int32_t holders = kind->is_of_team ? kind->exchange.shape.team.size : 1;
    return DIVIDE_UP(run.first_position + run.row_count, holders * KV_PAGE_TOKENS);
}

static void count_pages(struct planner *planner, struct part_list *list, struct batch_run run)
{
    list->pages += pages_seen(planner->kind, run);
}

static int32_t share_count(const struct planner *planner, const struct part_list *list, struct batch_run run)
{
    const struct cuda_backend *cuda = planner->cuda;
    if (!splits(cuda) || (list == &planner->tiles && !cuda_uses_prefill_kernel(cuda, planner->kind)))
        return 1;
    int32_t target = part_target(cuda, list->rule, planner->kind);
    int64_t share_pages = MAX(DIVIDE_UP(list->pages, target), list->rule->least_pages);
    return (int32_t)DIVIDE_UP(pages_seen(planner->kind, run), share_pages);
}

static void add_parts(struct planner *planner, struct part_list *list, struct batch_run run)
{
    int32_t count = share_count(planner, list, run);
    for (int32_t index = 0; list->parts && index < count; index++)
        list->parts[list->count + index] =
            (struct attention_part){run, index, count, planner->partials + index * run.row_count};
    list->count += count;
    if (count == 1)
        return;
    for (int32_t row = 0; planner->merges && row < run.row_count; row++)
        planner->merges[planner->merge_count + row] =
            (struct attention_merge){run.first_row + row, count, planner->partials + row, run.row_count};
    planner->merge_count += run.row_count;
    planner->partials += count * run.row_count;
}

/* What the lists have of a run, which may be no row. `places` is that of `cuda_gathers_run`. */
static struct batch_run listed_rows(const struct planner *planner, struct batch_run run, int32_t *places)
{
    const struct attention_kind *kind = planner->kind;
    int32_t first_place = *places;
    if (kind->latent && cuda_expands_run(planner->cuda, kind->latent, run))
        return (struct batch_run){0};
    if (kind->of_team) {
        run.first_page = first_place;
        return cuda_gathers_run(planner->cuda, &kind->exchange, run, places) ? run : (struct batch_run){0};
    }
    if (kind->is_of_team && cuda_gathers_run(planner->cuda, &kind->exchange, run, places))
        return (struct batch_run){0};
    int32_t first = MAX(run.first_row, planner->rows.first);
    int32_t end = MIN(run.first_row + run.row_count, planner->rows.first + planner->rows.count);
    return (struct batch_run){first - planner->rows.first, end - first,
                              run.first_position + first - run.first_row, run.first_page};
}

/* A run's last tile has the most keys, and goes first so that short ones fill the end of the launch. */
static void visit_tiles(struct planner *planner, const struct batch *batch,
                        void (*visit)(struct planner *planner, struct part_list *list, struct batch_run run))
{
    int32_t rows = tile_rows(planner->cuda, planner->kind);
    bool decodes = cuda_uses_decode_kernel(planner->cuda, planner->kind);
    for (int32_t i = 0, places = 0; i < batch->run_count; i++) {
        struct batch_run run = listed_rows(planner, batch->runs[i], &places);
        for (int32_t end = run.row_count; end > 0; end -= rows) {
            int32_t start = MAX(end - rows, 0);
            visit(planner, decodes && run.row_count == 1 ? &planner->decodes : &planner->tiles,
                  (struct batch_run){run.first_row + start, end - start, run.first_position + start,
                                     run.first_page});
        }
    }
}

struct attention_work cuda_attention_work_of_band(struct attention_work work, int32_t band)
{
    if (work.tiles) {
        work.tiles += (ptrdiff_t)band * work.counts.tiles;
        work.decodes += (ptrdiff_t)band * work.counts.decodes;
        work.merges += (ptrdiff_t)band * work.counts.merges;
    }
    return work;
}

struct attention_counts cuda_plan_attention(const struct cuda_backend *cuda,
                                            const struct attention_kind *kind, const struct batch *batch,
                                            struct attention_work lists)
{
    int32_t rows = band_rows(cuda, kind);
    struct attention_counts most = {.bands = DIVIDE_UP(batch->row_count, rows)};
    for (int32_t band = 0; band < most.bands; band++) {
        struct attention_work own = cuda_attention_work_of_band(lists, band);
        struct planner planner = {cuda,
                                  kind,
                                  {band * rows, rows},
                                  .tiles = {&PREFILL_RULE, .parts = own.tiles},
                                  .decodes = {&DECODE_RULE, .parts = own.decodes},
                                  .merges = own.merges};
        visit_tiles(&planner, batch, count_pages);
        visit_tiles(&planner, batch, add_parts);
        most.tiles = MAX(most.tiles, planner.tiles.count);
        most.decodes = MAX(most.decodes, planner.decodes.count);
        most.merges = MAX(most.merges, planner.merge_count);
    }
    return most;
}
