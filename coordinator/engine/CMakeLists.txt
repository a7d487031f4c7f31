trireme_library(engine
    SOURCES beams.c cluster.c constraint.c engine.c gate.c generation.c job.c routing.c seating.c
            shard_group.c terms.c workers.c
            adapter.c adapter_loads.c adapter_registry.c
    LINKS trireme_common trireme_hub trireme_link trireme_schedule trireme_text PkgConfig::LIBEVENT)
