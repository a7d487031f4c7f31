trireme_library(shard_layers
    SOURCES attention.c block.c experts.c latent.c mlp.c recurrent.c
    LINKS trireme_model)
