#include "shard/serve/supply.h"

void supply_take(const struct model *model, struct link_reader payload)
{
    const struct tower *tower = &model->tower;
    float *store = model_supplied_rows(model);
    struct link_attachment header;
    size_t hidden = (size_t)model->slice->config->stack.hidden_size;
    CHECK(link_read(&payload, &header, sizeof header) && header.rows.first >= 0 && header.rows.count > 0 &&
          header.rows.count <= model->limits.rows[ROW_PER_SUPPLIED] - header.rows.first);
    float *rows = store ? store + header.rows.first * hidden : NULL;
    if (header.kind == ATTACHMENT_VECTORS) {
        CHECK(payload.left == header.rows.count * hidden * sizeof *rows);
        if (rows)
            model->backend->ops->upload(model->backend, rows, payload.next, payload.left);
        return;
    }
    struct link_tile tile;
    CHECK(tower->slice && header.rows.count == tower_output_rows(tower->config));
    CHECK(link_read(&payload, &tile, sizeof tile) && payload.left == tower_tile_bytes(tower));
    tower_encode(tower, &tile, (const uint8_t *)payload.next, rows);
}
