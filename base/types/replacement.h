/* A kernel variant that a back end's start-up check has disabled. The link carries this struct unchanged. */
#pragma once

#include <stdint.h>

enum {
    MAX_REPLACEMENTS = 24
};

struct replacement {
    char variant[32];     /* such as "decode attention" */
    char replaced_by[64]; /* the plainer variant that runs in its place */
    char reason[224];
};

struct replacements {
    int32_t count;
    struct replacement items[MAX_REPLACEMENTS];
};
