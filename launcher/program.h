/* This program's own files. An upgrade may replace them under a running server, whose shards must still be
 * of its build when they start again. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "base/error.h"

struct program {
    char path[PATH_MAX];
    char plugin[PATH_MAX]; /* empty if a shard will find the right one by itself */
};

/* Where another process finds the files that this one had at the first call. Replaced ones can be reached
 * only `on_this_host`, and while this process lives. */
bool program_locate(bool on_this_host, struct program *program, struct error *error);
