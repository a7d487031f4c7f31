/* The input is a model's config.json, or a drafter's. Any JSON is written back to what reads the same. */
#include "model/drafter_config.h"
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

/* A drafter that fits reads only layers that its target has. */
static void read_as_drafter(enum drafter_kind kind)
{
    static const char text[] =
        "{\"model_type\": \"llama\", \"hidden_size\": 132, \"num_attention_heads\": 6, "
        "\"num_hidden_layers\": 8, \"vocab_size\": 331}";
    struct model_config target;
    struct model_config drafter;
    struct error error;
    cJSON *root = json_parse(text, strlen(text), &error);
    CHECK(model_config_read(root, &target, &error));
    cJSON_Delete(root);
    if (drafter_config_load(fuzz_folder(), kind, &target, &drafter, &error) != DRAFTER_FITS)
        return;
    CHECK(drafter.drafter.tap_count == target.stack.tap_count &&
          drafter.drafter.head_tokens <= target.vocabulary_size);
    for (int32_t i = 0; i < target.stack.tap_count; i++)
        CHECK(target.stack.taps[i] >= 0 && target.stack.taps[i] < target.stack.layer_count);
    CHECK(drafter_cost(&drafter, WEIGHT_FLOAT, &target, WEIGHT_FLOAT, false) > 0);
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
    read_as_drafter(DRAFTER_NONE);
    read_as_drafter(DRAFTER_MTP);
    if (!model_config_load(fuzz_folder(), &model, &generation, &error) ||
        !model_config_choose_context(&model, 0, &error))
        return;
    CHECK(model.stack.hidden_size > 0 && model.stack.layer_count > 0 && model.vocabulary_size > 0);
    struct partition whole = partition_whole(&model);
    CHECK(partition_first_heads(&model, &whole).head_size > 0);
}
