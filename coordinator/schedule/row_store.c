#include "coordinator/schedule/row_store.h"

#include <stdlib.h>
#include <string.h>

struct cell {
    struct digest digest;
    int32_t piece;    /* which cell-sized piece of the attachment this is */
    uint64_t used_in; /* the value of `plans` when the cell was last used; 0 while it is empty */
};

struct row_store {
    struct store_shape shape;
    struct cell *cells;
    uint64_t plans;
    int32_t cells_left; /* in the plan being made */
    int32_t tiles_left; /* likewise */
    bool has_refused;   /* likewise */
    uint64_t tiles_encoded;
};

struct row_store *row_store_create(struct store_shape shape)
{
    struct row_store *store = memory_new(1, sizeof *store);
    *store =
        (struct row_store){.shape = shape, .cells = memory_new((size_t)shape.cells, sizeof(struct cell))};
    return store;
}

void row_store_destroy(struct row_store *store)
{
    free(store->cells);
    free(store);
}

void row_store_begin_plan(struct row_store *store)
{
    store->plans++;
    store->cells_left = store->shape.cells;
    store->tiles_left = store->shape.tiles_per_step;
    store->has_refused = false;
}

bool row_store_has_room(const struct row_store *store)
{
    return !store->has_refused && store->cells_left > 0 && store->tiles_left > 0;
}

/* The rows of an attachment that are sent and kept together: all of a tile, or a cell's worth of vectors. */
struct parcel {
    const struct attachment *attachment;
    struct range rows;
    int32_t first_piece;
    int32_t cells; /* they are consecutive */
};

static struct parcel parcel_at(const struct row_store *store, const struct attachment *attachment,
                               int32_t row)
{
    int32_t cell_rows = store->shape.cell_rows;
    if (attachment->kind == ATTACHMENT_TILE)
        return (struct parcel){attachment, {0, attachment->rows}, 0, DIVIDE_UP(attachment->rows, cell_rows)};
    int32_t first = row - row % cell_rows;
    return (struct parcel){attachment, {first, MIN(attachment->rows - first, cell_rows)}, row / cell_rows, 1};
}

/* The parcel's first cell; -1 if any of its cells has been overwritten. */
static int32_t find(const struct row_store *store, struct parcel parcel)
{
    for (int32_t first = 0; first + parcel.cells <= store->shape.cells; first++) {
        const struct cell *cells = store->cells + first;
        int32_t i = 0;
        while (i < parcel.cells && cells[i].used_in && cells[i].piece == parcel.first_piece + i &&
               memcmp(&cells[i].digest, &parcel.attachment->digest, sizeof cells->digest) == 0)
            i++;
        if (i == parcel.cells)
            return first;
    }
    return -1;
}

bool row_store_can_spare(const struct row_store *store, struct span_list spans)
{
    for (int32_t i = 0; i < spans.count; i++) {
        const struct attachment *attachment = spans.items[i].attachment;
        if (attachment->kind == ATTACHMENT_TILE ? find(store, parcel_at(store, attachment, 0)) < 0
                                                : store->cells_left == 0)
            return false;
    }
    return true;
}

/* The first of `count` consecutive cells whose latest use is longest ago. NULL if the plan being made has a
 * cell in every such row of them. */
static struct cell *least_recently_used(const struct row_store *store, int32_t count)
{
    struct cell *oldest = NULL;
    uint64_t oldest_use = store->plans;
    for (int32_t first = 0; first + count <= store->shape.cells;) {
        int32_t latest = first;
        for (int32_t i = first; i < first + count; i++)
            latest = store->cells[i].used_in >= store->cells[latest].used_in ? i : latest;
        if (store->cells[latest].used_in < oldest_use) {
            oldest = store->cells + first;
            oldest_use = store->cells[latest].used_in;
        }
        first = latest + 1;
    }
    return oldest;
}

static int32_t first_row_of(const struct row_store *store, const struct cell *cell)
{
    return (int32_t)(cell - store->cells) * store->shape.cell_rows;
}

/* Sends the parcel to some cells. NULL if that has to wait for another step. */
static struct cell *deliver(struct row_store *store, struct plan *plan, struct parcel parcel)
{
    const struct attachment *attachment = parcel.attachment;
    bool is_tile = attachment->kind == ATTACHMENT_TILE;
    CHECK(parcel.cells <= store->shape.cells);
    struct cell *cells = is_tile && store->tiles_left == 0 ? NULL : least_recently_used(store, parcel.cells);
    if (!cells)
        return NULL;
    store->tiles_left -= is_tile;
    store->tiles_encoded += is_tile;
    for (int32_t i = 0; i < parcel.cells; i++)
        cells[i] = (struct cell){attachment->digest, .piece = parcel.first_piece + i};

    struct range rows = parcel.rows;
    ARRAY_PUSH(
        &plan->deliveries,
        (struct plan_delivery){.header = {attachment->kind, {first_row_of(store, cells), rows.count}},
                               .data = attachment->data + attachment->size * rows.first / attachment->rows,
                               .size = attachment->size * rows.count / attachment->rows});
    return cells;
}

static const struct cell *pin(struct row_store *store, struct plan *plan, struct parcel parcel)
{
    int32_t first = find(store, parcel);
    struct cell *cells = first < 0 ? deliver(store, plan, parcel) : store->cells + first;
    if (!cells)
        return NULL;
    for (struct cell *cell = cells; cell < cells + parcel.cells; cell++) {
        store->cells_left -= cell->used_in != store->plans;
        cell->used_in = store->plans;
    }
    return cells;
}

int32_t row_store_supply(struct row_store *store, struct plan *plan, struct span_list spans,
                         struct range positions, int32_t first_row)
{
    int32_t end = positions.first + positions.count;
    spans = span_list_within(spans, positions.first, end);
    for (int32_t i = 0; i < spans.count; i++) {
        const struct span *span = &spans.items[i];
        int32_t last = MIN(span_end(span), end);
        for (int32_t position = MAX(span->first_position, positions.first), rows; position < last;
             position += rows) {
            struct parcel parcel = parcel_at(store, span->attachment, position - span->first_position);
            int32_t offset = position - span->first_position - parcel.rows.first;
            const struct cell *cell = pin(store, plan, parcel);
            if (!cell) {
                store->has_refused = true;
                return position - positions.first;
            }
            rows = MIN(parcel.rows.count - offset, last - position);
            ARRAY_PUSH(&plan->supplies,
                       (struct plan_supply){.rows = {first_row + position - positions.first, rows},
                                            .first_stored = first_row_of(store, cell) + offset});
        }
    }
    return positions.count;
}

uint64_t row_store_tiles_encoded(const struct row_store *store)
{
    return store->tiles_encoded;
}
