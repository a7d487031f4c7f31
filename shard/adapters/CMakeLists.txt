trireme_library(shard_adapters
    SOURCES check.c dora.c files.c floats.c layout.c packing.c
    LINKS trireme_checkpoint trireme_shard_load)
set_source_files_properties(dora.c PROPERTIES COMPILE_OPTIONS -O3)
