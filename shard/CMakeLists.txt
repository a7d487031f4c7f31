pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc)

trireme_library(shard
    SOURCES checkpoint.c cores.c device.c gpu_fit.c load.c locate.c partition.c shard.c slots.c start.c
            quantized_load.c quantized_read.c quantized_tensor.c
            models/decoder.c models/parameters.c models/rope.c
    LINKS trireme_common trireme_cpu trireme_cuda_load trireme_host trireme_link PkgConfig::HWLOC)
