/* The input is a model's config.json. Any JSON is written back to what reads the same. */
#include "model/partition.h"
#include "tests/fuzz/fuzz.h"

static void rewrite(const char *data, size_t size, struct buffer *out)
{
    struct error error;
    cJSON *root = json_parse(data, size, &error);
    if (root)
        json_write_value(out, root);
    cJSON_Delete(root);
}

void fuzz_one(const char *data, size_t size)
{
    struct buffer once = {0};
    struct buffer twice = {0};
    rewrite(data, size, &once);
    rewrite(buffer_text(&once), once.length, &twice);
    CHECK(fuzz_equal(&once, &twice));
    buffer_free(&once);
    buffer_free(&twice);

    struct model_config model;
    struct generation_config generation;
    struct error error;
    fuzz_write("config.json", data, size);
    if (!model_config_load(fuzz_folder(), &model, &generation, &error) ||
        !model_config_choose_context(&model, 0, &error))
        return;
    CHECK(model.stack.hidden_size > 0 && model.stack.layer_count > 0 && model.vocabulary_size > 0);
    struct partition whole = partition_whole(&model);
    CHECK(partition_first_heads(&model, &whole).head_size > 0);
}
