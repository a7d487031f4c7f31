#include "model/blocks/kind.h"

#define KIND_ADDRESS(type, name) [type] = &block_kind_##name,

const struct block_kind *block_kind_of(const struct block_spec *spec)
{
    static const struct block_kind *const kinds[] = {FOR_EACH_BLOCK(KIND_ADDRESS)};
    CHECK((size_t)spec->type < COUNT_OF(kinds));
    return kinds[spec->type];
}
