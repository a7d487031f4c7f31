pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

trireme_library(schedule
    SOURCES adapter_slots.c attachment.c page_pool.c pooling.c prefix_cache.c row_store.c rows.c
            scheduler.c seats.c sequence.c waiting.c
    LINKS trireme_base trireme_link PkgConfig::CRYPTO)
