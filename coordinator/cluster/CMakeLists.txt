trireme_library(cluster
    SOURCES changes.c cluster.c gate.c job.c nodes.c seating.c shard_group.c terms.c
    LINKS trireme_link PkgConfig::LIBEVENT)
