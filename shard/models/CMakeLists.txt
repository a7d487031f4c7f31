trireme_library(shard_models
    SOURCES blocks.c decoder.c encoder.c head.c parameters.c tower.c
    LINKS trireme_base trireme_model)
