trireme_library(engine
    SOURCES adapter.c adapter_loads.c adapter_registry.c beams.c constraint.c control.c engine.c generation.c
            guesser.c lookup.c routing.c workers.c
    LINKS trireme_cluster trireme_hub trireme_schedule trireme_text PkgConfig::LIBEVENT)
