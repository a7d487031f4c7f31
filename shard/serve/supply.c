#include "shard/serve/supply.h"

#include <stdlib.h>

/* Deepstack adds to every supplied row, so it must find zeros for those that are no image's. */
static void take_vectors(const struct model *model, struct range rows, struct link_reader payload)
{
    struct backend *backend = model->backend;
    const struct model_config *config = model->slice->config;
    size_t hidden = (size_t)config->stack.hidden_size;
    float *store = model_supplied_rows(model);
    CHECK(payload.left == rows.count * hidden * sizeof *store);
    if (!store)
        return;
    backend->ops->upload(backend, store + rows.first * hidden, payload.next, payload.left);
    if (config->tower.tap_count == 0)
        return;
    void *zeros = memory_new(payload.left, 1);
    for (int32_t tap = 0; tap < config->tower.tap_count; tap++)
        backend->ops->upload(backend, tower_tap_rows(&model->tower, tap) + rows.first * hidden, zeros,
                             payload.left);
    free(zeros);
}

void supply_take(const struct model *model, struct link_reader payload)
{
    const struct tower *tower = &model->tower;
    struct link_attachment header;
    CHECK(link_read(&payload, &header, sizeof header) && header.rows.first >= 0 && header.rows.count > 0 &&
          header.rows.count <= model->limits.rows[ROW_PER_SUPPLIED] - header.rows.first);
    if (header.kind == ATTACHMENT_VECTORS) {
        take_vectors(model, header.rows, payload);
        return;
    }
    struct link_tile tile;
    CHECK(tower->slice && link_read(&payload, &tile, sizeof tile) && tile.width > 0 && tile.height > 0);
    CHECK(payload.left == (size_t)tile.width * (size_t)tile.height * TOWER_CHANNELS);
    struct tile_input input = tile_input_of(tower->config, &tile, (const uint8_t *)payload.next);
    CHECK(input.groups == header.rows.count && input.groups <= tower->config->most_rows);
    tower_encode(tower, &input, model_supplied_rows(model), header.rows.first);
}
