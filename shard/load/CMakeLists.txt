trireme_library(shard_load
    SOURCES head_load.c identity.c load.c locate.c pieces.c quantized_load.c read_ahead.c spare_tensors.c
            tied_head.c
    LINKS trireme_checkpoint trireme_model trireme_shard_models)
