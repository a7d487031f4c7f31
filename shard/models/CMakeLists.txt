trireme_library(shard_models
    SOURCES endings.c model.c stack.c tower.c
    LINKS trireme_shard_layers)
