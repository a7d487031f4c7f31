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

/* Gives the paths at which another process finds the files that this process had at the first call. Files
 * that have been replaced since can be reached only `on_this_host`, and only while this process lives. */
bool program_locate(bool on_this_host, struct program *program, struct error *error);
