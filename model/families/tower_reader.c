/* What the families' vision towers share in config.json. */
#include "model/families/family.h"

bool config_read_tower_layers(const cJSON *config, struct family_settings *settings, struct stack_spec *stack,
                              struct error *error)
{
    struct attention_spec *attention = &settings->attention;
    if (!config_read_shape(config, settings, error) ||
        !config_read_activation(config, "hidden_act", settings, error))
        return false;
    if (attention->query_heads * attention->head_size != settings->hidden_size)
        return FAIL(error, "hidden_size is %d; it must be a multiple of num_attention_heads, %d",
                    settings->hidden_size, attention->query_heads);
    bool rotates = settings->rope.base > 0;
    if (rotates && attention->head_size % 4 != 0)
        return FAIL(error, "the head size is %d; RoPE by row and column needs a multiple of 4",
                    attention->head_size);
    attention->kv_heads = attention->query_heads;
    attention->unrotated = rotates ? 0 : attention->head_size;
    return family_list_layers(NULL, settings, stack, error);
}
