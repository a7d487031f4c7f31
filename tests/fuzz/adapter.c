/* The input is an adapter_config.json, which is read beside the tensors of a real adapter. */
#include "base/file.h"
#include "checkpoint/adapter_config.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(const char *data, size_t size)
{
    static const char module[] = "model.layers.0.self_attn.q_proj";
    static struct buffer tensors;
    struct error error;
    if (tensors.length == 0) {
        char *path = file_join(fuzz_model(), "adapter/" ADAPTER_WEIGHTS_FILE);
        CHECK(file_read_text(path, &tensors, &error));
        fuzz_write(ADAPTER_WEIGHTS_FILE, tensors.data, tensors.length);
        free(path);
    }
    fuzz_write(ADAPTER_CONFIG_FILE, data, size);
    struct adapter_config config;
    if (!adapter_config_load(fuzz_folder(), &config, NULL, &error))
        return;
    if (config.kind == ADAPTER_LORA) {
        CHECK(adapter_config_scaling(&config, module).rank > 0);
        adapter_config_names_target(&config, module);
    }
    adapter_config_free(&config);
}
