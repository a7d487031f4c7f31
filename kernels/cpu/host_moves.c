#include "kernels/cpu/host_moves.h"

#include <string.h>

#include "kernels/cpu/host_backend.h"

static struct host_page find(struct backend *backend, struct moved_pool pool, int32_t layer, int32_t page,
                             bool will_write)
{
    struct host_page found =
        ((struct host_backend *)backend)->hooks->find_page(backend, pool.pool, layer, page, will_write);
    found.byte_count = pool.is_view ? 0 : found.byte_count;
    return found;
}

size_t host_packed_bytes(struct backend *backend, struct moved_pool pool)
{
    struct host_page page = pool.layers > 0 ? find(backend, pool, 0, 0, false) : (struct host_page){0};
    return ROUND_UP((page.byte_count + page.form_count) * (size_t)pool.layers, 16);
}

void host_move(struct backend *backend, void *device, void *host, size_t bytes, enum move_direction direction)
{
    (void)backend;
    memcpy(direction == MOVE_TO_HOST ? host : device, direction == MOVE_TO_HOST ? device : host, bytes);
}

void host_move_pages(struct backend *backend, struct moved_pool pool, const struct page_move *moves,
                     int32_t count, enum move_direction direction)
{
    for (const struct page_move *move = moves; move < moves + count; move++) {
        char *packed = move->packed;
        for (int32_t layer = 0; layer < pool.layers; layer++) {
            struct host_page page = find(backend, pool, layer, move->page, false);
            host_move(backend, page.bytes, packed, page.byte_count, direction);
            packed += page.byte_count;
            /* Attention is faster in a layer whose forms have never been written. */
            if (memcmp(page.forms, packed, page.form_count) != 0) {
                find(backend, pool, layer, move->page, direction == MOVE_TO_DEVICE);
                host_move(backend, page.forms, packed, page.form_count, direction);
            }
            packed += page.form_count;
        }
    }
}

void host_order_moves(struct backend *backend)
{
    (void)backend;
}

bool host_moves_have_ended(struct backend *backend, bool wait)
{
    (void)backend, (void)wait;
    return true;
}
