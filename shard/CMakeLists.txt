pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc)

trireme_library(shard
    SOURCES checkpoint.c cores.c device.c footprint.c gpu_fit.c head_load.c
            identity.c load.c locate.c monitor.c
            partition.c pieces.c pooling.c
            quantized_load.c quantized_read.c quantized_tensor.c read_ahead.c
            shard.c slots.c spare_tensors.c start.c steps.c supply.c tied_head.c
            models/blocks.c models/decoder.c models/encoder.c models/head.c
            models/parameters.c models/rope.c models/tower.c
            adapters/base.c adapters/check.c adapters/dora.c adapters/files.c adapters/floats.c adapters/image.c
            adapters/layout.c adapters/loader.c
    LINKS trireme_common trireme_cpu trireme_cuda_load trireme_host trireme_hub trireme_link
          PkgConfig::HWLOC)
set_source_files_properties(adapters/dora.c PROPERTIES COMPILE_OPTIONS -O3)
