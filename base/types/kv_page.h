/* The unit in which the coordinator hands out KV memory and back ends lay it out. */
#pragma once

#include <stdint.h>

enum {
    KV_PAGE_TOKENS = 16,
    MAX_PAGE_TABLES = 48, /* of one sequence; see model/cache_groups.h */
};

/* Between a page and its packed form in host memory. */
struct page_move {
    int32_t page;
    char *packed;
};

enum move_direction {
    MOVE_TO_HOST,
    MOVE_TO_DEVICE,
};

struct page_copy {
    int32_t source;
    int32_t target;
};
