#include "shard/supply.h"

enum {
    CELL_ROWS = 32
};

struct store_shape supply_store_shape(const struct link_setup *setup)
{
    return (struct store_shape){.cells = DIVIDE_UP(setup->options.supplied_rows, CELL_ROWS),
                                .cell_rows = CELL_ROWS,
                                .tiles_per_step = 1};
}

void supply_take(const struct decoder *model, struct link_reader payload)
{
    struct link_attachment header;
    size_t hidden = (size_t)model->config.hidden_size;
    CHECK(link_read(&payload, &header, sizeof header) && header.rows.first >= 0 && header.rows.count > 0 &&
          header.rows.count <= model->supplied_rows - header.rows.first);
    CHECK(header.kind == ATTACHMENT_VECTORS && payload.left == header.rows.count * hidden * sizeof(float));
    if (model->supplied)
        model->backend->ops->upload(model->backend, model->supplied + header.rows.first * hidden,
                                    payload.next, payload.left);
}
