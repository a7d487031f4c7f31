#include "shard/serve/supply.h"

enum {
    CELL_ROWS = 32, /* without a tower */
    /* Decoding streams wait while the tower runs. A tile takes a CPU seconds, and a GPU milliseconds. */
    CPU_TILES_PER_STEP = 1,
    GPU_TILES_PER_STEP = 8,
};

struct store_shape supply_store_shape(const struct link_setup *setup, bool on_gpu)
{
    const struct tower_config *tower = &setup->model.tower;
    int32_t rows = setup->options.supplied_rows + (tower->kind ? setup->options.image_rows : 0);
    int32_t cell_rows = tower->kind ? tower_output_rows(tower) : CELL_ROWS;
    return (struct store_shape){.cells = DIVIDE_UP(rows, cell_rows),
                                .cell_rows = cell_rows,
                                .tiles_per_step = on_gpu ? GPU_TILES_PER_STEP : CPU_TILES_PER_STEP};
}

void supply_take(const struct decoder *model, const struct tower *tower, struct link_reader payload)
{
    struct link_attachment header;
    size_t hidden = (size_t)model->config.hidden_size;
    CHECK(link_read(&payload, &header, sizeof header) && header.rows.first >= 0 && header.rows.count > 0 &&
          header.rows.count <= model->supplied_rows - header.rows.first);
    float *rows = model->supplied ? model->supplied + header.rows.first * hidden : NULL;
    if (header.kind == ATTACHMENT_VECTORS) {
        CHECK(payload.left == header.rows.count * hidden * sizeof *rows);
        if (rows)
            model->backend->ops->upload(model->backend, rows, payload.next, payload.left);
        return;
    }
    struct link_tile tile;
    CHECK(tower->is_here && header.rows.count == tower_output_rows(&model->config.tower));
    CHECK(link_read(&payload, &tile, sizeof tile) && payload.left == tower_tile_bytes(tower));
    tower_encode(tower, &tile, (const uint8_t *)payload.next, rows);
}
