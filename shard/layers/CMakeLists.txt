trireme_library(shard_layers
    SOURCES attention.c block.c compressed.c experts.c indexer.c latent.c mlp.c recurrent.c sparse.c
    LINKS trireme_model)
