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

static struct cell *find(const struct row_store *store, const struct attachment *attachment, int32_t piece)
{
    for (struct cell *cell = store->cells; cell < store->cells + store->shape.cells; cell++)
        if (cell->used_in && cell->piece == piece &&
            memcmp(&cell->digest, &attachment->digest, sizeof cell->digest) == 0)
            return cell;
    return NULL;
}

bool row_store_can_spare(const struct row_store *store, struct span_list spans)
{
    for (int32_t i = 0; i < spans.count; i++) {
        const struct attachment *attachment = spans.items[i].attachment;
        if (attachment->kind == ATTACHMENT_TILE ? !find(store, attachment, 0) : store->cells_left == 0)
            return false;
    }
    return true;
}

static struct cell *least_recently_used(const struct row_store *store)
{
    struct cell *oldest = store->cells;
    for (struct cell *cell = oldest; cell < store->cells + store->shape.cells; cell++)
        oldest = cell->used_in < oldest->used_in ? cell : oldest;
    return oldest;
}

static int32_t first_row_of(const struct row_store *store, const struct cell *cell)
{
    return (int32_t)(cell - store->cells) * store->shape.cell_rows;
}

/* Sends the piece to a cell. NULL if that has to wait for another step. */
static struct cell *deliver(struct row_store *store, struct plan *plan, const struct attachment *attachment,
                            int32_t piece)
{
    bool is_tile = attachment->kind == ATTACHMENT_TILE;
    if (store->cells_left == 0 || (is_tile && store->tiles_left == 0))
        return NULL;
    store->tiles_left -= is_tile;
    store->tiles_encoded += is_tile;
    struct cell *cell = least_recently_used(store);
    cell->digest = attachment->digest;
    cell->piece = piece;

    int32_t skipped = piece * store->shape.cell_rows;
    int32_t rows = MIN(attachment->rows - skipped, store->shape.cell_rows);
    CHECK(!is_tile || rows == attachment->rows);
    ARRAY_PUSH(
        &plan->deliveries,
        (struct plan_delivery){.header = {attachment->kind, {first_row_of(store, cell), rows}},
                               .data = attachment->data + attachment->size * skipped / attachment->rows,
                               .size = attachment->size * rows / attachment->rows});
    return cell;
}

static const struct cell *pin(struct row_store *store, struct plan *plan, const struct attachment *attachment,
                              int32_t piece)
{
    struct cell *cell = find(store, attachment, piece);
    if (!cell && !(cell = deliver(store, plan, attachment, piece)))
        return NULL;
    store->cells_left -= cell->used_in != store->plans;
    cell->used_in = store->plans;
    return cell;
}

int32_t row_store_supply(struct row_store *store, struct plan *plan, struct span_list spans,
                         struct range positions, int32_t first_row)
{
    int32_t end = positions.first + positions.count;
    int32_t cell_rows = store->shape.cell_rows;
    spans = span_list_within(spans, positions.first, end);
    for (int32_t i = 0; i < spans.count; i++) {
        const struct span *span = &spans.items[i];
        int32_t last = MIN(span_end(span), end);
        for (int32_t position = MAX(span->first_position, positions.first), rows; position < last;
             position += rows) {
            int32_t offset = position - span->first_position;
            const struct cell *cell = pin(store, plan, span->attachment, offset / cell_rows);
            if (!cell) {
                store->has_refused = true;
                return position - positions.first;
            }
            rows = MIN(cell_rows - offset % cell_rows, last - position);
            ARRAY_PUSH(&plan->supplies,
                       (struct plan_supply){.rows = {first_row + position - positions.first, rows},
                                            .first_stored = first_row_of(store, cell) + offset % cell_rows});
        }
    }
    return positions.count;
}

uint64_t row_store_tiles_encoded(const struct row_store *store)
{
    return store->tiles_encoded;
}
