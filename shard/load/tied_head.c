#include "shard/load/tied_head.h"

#include <stdlib.h>

#include "base/activity.h"

#define COMPARED_BYTES (256 * KIB)

static bool same_values(const struct tensor *const pair[2], char *const values[2], size_t count)
{
    if (pair[0]->dtype == pair[1]->dtype &&
        memcmp(values[0], values[1], count * dtype_size(pair[0]->dtype)) == 0)
        return true;
    for (size_t i = 0; i < count; i++)
        if (dtype_load(values[0], pair[0]->dtype, i) != dtype_load(values[1], pair[1]->dtype, i))
            return false;
    return true;
}

bool tied_head_compare(const struct checkpoint *checkpoint, const struct model_config *config,
                       struct range share, bool *differs, struct error *error)
{
    struct locator locator = locator_create(checkpoint, config);
    const struct tensor *pair[2];
    *differs = false;
    if (!locate_tied_pair(&locator, pair))
        return true;
    struct range rows = range_split((int32_t)pair[0]->shape[0], share.count, share.first);
    struct range columns = {0, config->stack.hidden_size};
    size_t row_bytes = sizeof(float) * columns.count;
    int32_t at_once = (int32_t)DIVIDE_UP(COMPARED_BYTES, row_bytes);
    char *values[] = {memory_new((size_t)at_once, row_bytes), memory_new((size_t)at_once, row_bytes)};
    bool ok = true;
    for (int32_t done = 0; ok && !*differs && done < rows.count; done += at_once) {
        struct range some = {rows.first + done, MIN(at_once, rows.count - done)};
        ok = checkpoint_read(checkpoint, pair[0], some, columns, values[0], error) &&
             checkpoint_read(checkpoint, pair[1], some, columns, values[1], error);
        *differs = ok && !same_values(pair, values, (size_t)some.count * columns.count);
        activity_note();
    }
    free(values[0]);
    free(values[1]);
    return ok;
}
