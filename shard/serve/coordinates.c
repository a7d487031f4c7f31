#include "shard/serve/coordinates.h"

static void apply_stretch(int32_t *coordinates, const struct plan_stretch *stretch)
{
    int32_t *out = coordinates + (size_t)stretch->rows.first * COORDINATE_AXES;
    int32_t columns = stretch->columns;
    for (int32_t row = 0; row < stretch->rows.count; row++, out += COORDINATE_AXES) {
        int32_t token = stretch->skipped + row;
        out[0] = stretch->origin + (columns ? 0 : row);
        out[1] = stretch->origin + (columns ? token / columns : row);
        out[2] = stretch->origin + (columns ? token % columns : row);
    }
}

void coordinates_apply(int32_t *coordinates, const struct plan *plan, struct batch *batch)
{
    if (!coordinates)
        return;
    for (int32_t i = 0; i < batch->row_count * COORDINATE_AXES; i++)
        coordinates[i] = batch->positions[i / COORDINATE_AXES];
    for (size_t i = 0; i < plan->stretches.count; i++) {
        struct range rows = plan->stretches.items[i].rows;
        CHECK(rows.first >= 0 && rows.count <= batch->row_count - rows.first);
        apply_stretch(coordinates, &plan->stretches.items[i]);
    }
    batch->coordinates = coordinates;
}
