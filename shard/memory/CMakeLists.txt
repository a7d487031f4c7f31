trireme_library(shard_memory
    SOURCES footprint.c limits.c pool_size.c
    LINKS trireme_cpu trireme_shard_adapters)
