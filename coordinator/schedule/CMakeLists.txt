pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

trireme_library(schedule
    SOURCES adapter_slots.c attachment.c depths.c drafting.c offload.c pooling.c proposals.c row_store.c rows.c scheduler.c seats.c
            sequence.c step_cost.c stretches.c waiting.c cache/cache.c cache/full.c cache/page_pool.c cache/prefix_cache.c
            cache/state_cache.c cache/window.c
    LINKS trireme_base trireme_link PkgConfig::CRYPTO)
