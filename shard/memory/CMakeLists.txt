trireme_library(shard_memory
    SOURCES footprint.c kv_cache.c limits.c pool_size.c state_pool.c team_size.c
    LINKS trireme_cpu trireme_shard_adapters)
