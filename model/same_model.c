#include "model/same_model.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"

/* Keys that say who saved a model and how, and are never the reason for a difference. */
static bool is_remark(const char *key)
{
    static const char *const remarks[] = {
        "_name_or_path", "transformers_version", "dtype",        "torch_dtype",
        "use_cache",     "bos_token_id",         "eos_token_id", "pad_token_id"};
    for (size_t i = 0; i < COUNT_OF(remarks); i++)
        if (strcmp(key, remarks[i]) == 0)
            return true;
    return false;
}

/* Lists the members of `one` that `other` lacks; and unless `only_absent`, those that have another value
 * there. */
static void list_differences(struct buffer *out, const cJSON *one, const cJSON *other, bool only_absent)
{
    for (const cJSON *member = one->child; member; member = member->next) {
        const cJSON *twin = json_get(other, member->string);
        if (!is_remark(member->string) && !cJSON_IsNull(member) &&
            (!twin || (!only_absent && !cJSON_Compare(member, twin, true))))
            buffer_printf(out, "%s%.40s", out->length ? ", " : "", member->string);
    }
}

/* The tensors' own type counts, not the one that the config names. Only a table of positions depends on the
 * padding token, and `first_position` shows that. */
static bool read_meaning(const cJSON *root, struct model_config *model, struct error *error)
{
    bool ok = model_config_read(root, model, error);
    model->dtype = DTYPE_AUTO;
    model->pad_token = -1;
    return ok;
}

bool same_model_check(const cJSON *served, const char *folder, const char *overrides,
                      const struct quantization_config *quantization, struct error *error)
{
    cJSON *root = model_config_parse(folder, overrides, error);
    if (!root)
        return false;
    struct model_config *models = memory_new(2, sizeof *models);
    bool ok = read_meaning(served, &models[0], error) && read_meaning(root, &models[1], error) &&
              quantization_config_read(folder, root, &models[1].quantization, error);
    if (!ok)
        error_prefix(error, "%s/config.json", folder);
    memcpy(&models[0].quantization, quantization, sizeof *quantization);
    /* Both are plain data, which the same code has written over zeros. */
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison) */
    if (ok && memcmp(&models[0], &models[1], sizeof *models) != 0) {
        struct buffer keys = {0};
        list_differences(&keys, root, served, false);
        list_differences(&keys, served, root, true);
        ok = FAIL(error,
                  "%s/config.json describes another model than the served one; it differs in %.500s; only "
                  "the weights may change",
                  folder, keys.length ? keys.data : "its quantization");
        buffer_free(&keys);
    }
    free(models);
    cJSON_Delete(root);
    return ok;
}
