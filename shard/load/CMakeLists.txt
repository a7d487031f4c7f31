trireme_library(shard_load
    SOURCES check.c create.c fill.c identity.c locate.c pieces.c quantized_load.c read_ahead.c shapes.c
            spare_tensors.c tied_head.c
    LINKS trireme_checkpoint trireme_model trireme_shard_models)
