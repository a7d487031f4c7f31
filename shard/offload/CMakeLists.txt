pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

trireme_library(shard_offload
    SOURCES disk_store.c finder.c host_store.c mover.c offload.c
    LINKS trireme_checkpoint trireme_link trireme_shard_memory PkgConfig::CRYPTO)
