trireme_library(engine
    SOURCES beams.c constraint.c engine.c generation.c replica.c workers.c
    LINKS trireme_common trireme_link trireme_schedule trireme_text PkgConfig::LIBEVENT)
