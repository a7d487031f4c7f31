#include "model/blocks/indexer.h"

#include "model/lister.h"

void list_indexer(struct lister *lister, const struct indexer_spec *spec, int32_t query_rank,
                  int32_t *tensors)
{
    int32_t width = spec->heads * spec->head_size;
    tensors[INDEXER_QUERIES] =
        list_in_layer(lister, (struct tensor_spec){.parts = {{"self_attn.indexer.wq_b", axis_whole(width)}},
                                                   .columns = axis_whole(query_rank)});
    tensors[INDEXER_WEIGHTS] = list_in_layer(
        lister, (struct tensor_spec){.parts = {{"self_attn.indexer.weights_proj", axis_whole(spec->heads)}},
                                     .columns = lister_hidden(lister),
                                     .precision = PRECISION_FLOAT});
    list_scratch(lister, 2, width);
    list_float_scratch(lister, spec->heads);
    list_selection(lister, spec->most_selected);
}
