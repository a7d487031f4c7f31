trireme_library(shard_layers
    SOURCES attention.c block.c experts.c mlp.c
    LINKS trireme_model)
