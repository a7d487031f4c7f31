/* Moves in host memory, which end before their calls do. */
#pragma once

#include "kernels/ops.h"

/* What the functions below need to know of a back end's own `struct kv_pool`. */
struct moved_pool {
    const struct kv_pool *pool;
    int32_t layers;
    bool is_view;
};

size_t host_packed_bytes(struct backend *backend, struct moved_pool pool);
void host_move_pages(struct backend *backend, struct moved_pool pool, const struct page_move *moves,
                     int32_t count, enum move_direction direction);

void host_move(struct backend *backend, void *device, void *host, size_t bytes,
               enum move_direction direction);
void host_order_moves(struct backend *backend);
bool host_moves_have_ended(struct backend *backend, bool wait);

#define HOST_MOVE_OPS                                                                          \
    .allocate_host = host_backend_reserve, .move = host_move, .await_moves = host_order_moves, \
    .mark_moves = host_order_moves, .moves_have_ended = host_moves_have_ended
