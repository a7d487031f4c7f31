/* The bytes of the libraries that are built from this folder's files, for `child_preload`. */
#pragma once

#include <stddef.h>

extern const unsigned char loopback_library[], shards_only_library[];
extern const size_t loopback_library_size, shards_only_library_size;

/* What shards_only.c starts: this program, and the first two words after `shard --coordinator`. */
#define SHARDS_ONLY_PROGRAM "TRIREME_NODE_PROGRAM"
#define SHARDS_ONLY_COORDINATOR "TRIREME_NODE_COORDINATOR"
#define SHARDS_ONLY_MODEL "TRIREME_NODE_MODEL" /* may be unset */
/* The host's name that it gives the daemon. */
#define SHARDS_ONLY_NAME "TRIREME_NODE_NAME"
