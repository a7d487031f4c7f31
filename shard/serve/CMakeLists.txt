pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc)

trireme_library(shard_serve
    SOURCES adapter_base.c adapter_loader.c agreement.c coordinates.c cores.c device.c drafter_start.c drafts.c
            model_files.c monitor.c offload_start.c orders.c page_tables.c pooling.c shard.c shard_link.c slots.c
            start.c steps.c supply.c team.c
    LINKS trireme_cuda_load trireme_host trireme_hub trireme_link trireme_shard_memory trireme_shard_offload
          PkgConfig::HWLOC)
