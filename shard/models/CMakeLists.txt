trireme_library(shard_models
    SOURCES drafter.c endings.c model.c stack.c tile_input.c tower.c
    LINKS trireme_shard_layers)
set_source_files_properties(tile_input.c PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
