#include "coordinator/speculative_config.h"

#include <fnmatch.h>
#include <string.h>

#include "base/log.h"

#define FLAG "--speculative-config"

static const struct {
    const char *pattern;
    enum draft_method method;
} methods[] = {{"ngram", METHOD_LOOKUP},  {"ngram_gpu", METHOD_LOOKUP},
               {"suffix", METHOD_LOOKUP}, {"draft_model", METHOD_DRAFT_MODEL},
               {"eagle3", METHOD_EAGLE3}, {"mtp", METHOD_MTP},
               {"*_mtp", METHOD_MTP}};

/* The first pattern that matches a key counts. A key without a reason is read. */
static const struct {
    const char *pattern;
    const char *why_ignored;
} keys[] = {
    {"method", NULL},
    {"model", NULL},
    {"revision", NULL},
    {"subfolder", NULL},
    {"quantization", NULL},
    {"num_speculative_tokens", NULL},
    {"prompt_lookup_min", NULL},
    {"prompt_lookup_max", "a match may have any length"},
    {"suffix_decoding_*", "a lookup searches only its own request, and a match may have any length"},
    {"draft_tensor_parallel_size", "a drafter is split like its target"},
    {"*_batch_size", "the depth follows the load by itself"},
    {"*_sample_method", "a drafted token is kept if it equals the one that is sampled"},
    {"*", "there is no such setting"},
};

/* The names come from the user, so the log gets them as JSON strings. */
static void log_unused(const char *kind, const char *name, const char *consequence)
{
    struct buffer quoted = {0};
    json_write_bytes(&quoted, name, strnlen(name, 100));
    log_info(FLAG ": the %s %s %s", kind, quoted.data, consequence);
    buffer_free(&quoted);
}

static void log_ignored_keys(const cJSON *root)
{
    for (const cJSON *item = root->child; item; item = item->next) {
        size_t i = 0;
        while (i + 1 < COUNT_OF(keys) && fnmatch(keys[i].pattern, item->string, 0) != 0)
            i++;
        if (!keys[i].why_ignored || cJSON_IsNull(item))
            continue;
        struct error consequence;
        error_format(&consequence, "has no effect: %s", keys[i].why_ignored);
        log_unused("key", item->string, consequence.message);
    }
}

static bool read_method(struct speculative_config *config, struct error *error)
{
    const char *name = NULL;
    if (!json_read_string(config->root, "method", &name, error))
        return false;
    if (!name && config->model &&
        (strcmp(config->model, "ngram") == 0 || strcmp(config->model, "[ngram]") == 0))
        name = "ngram";
    if (!name) {
        config->method = config->model || config->subfolder ? METHOD_OF_MODEL : METHOD_LOOKUP;
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (fnmatch(methods[i].pattern, name, 0) != 0)
            continue;
        config->method = methods[i].method;
        bool needs_model = config->method == METHOD_DRAFT_MODEL || config->method == METHOD_EAGLE3;
        return !needs_model || config->model || config->subfolder ||
               FAIL(error, "the method %s needs a model, which is a folder or a hub id", name);
    }
    log_unused("method", name, "is not supported, so drafts come from the lookup alone");
    return true;
}

/* A quantized checkpoint says by itself how it is stored, so the names of those formats ask for nothing. */
static bool read_quantization(struct speculative_config *config, struct error *error)
{
    const char *name = "";
    if (!json_read_string(config->root, "quantization", &name, error))
        return false;
    config->quantization = strcmp(name, "int8") == 0   ? WEIGHT_INT8
                           : strcmp(name, "int4") == 0 ? WEIGHT_INT4
                           : strcmp(name, "fp8") == 0  ? WEIGHT_FP8
                                                       : WEIGHT_FLOAT;
    if (*name && config->quantization == WEIGHT_FLOAT)
        log_unused("quantization", name, "has no effect: only int8, int4 and fp8 are made at load");
    return true;
}

static bool refuse_lossy_acceptance(const cJSON *root, struct error *error)
{
    const char *name = json_get_string(root, "rejection_sample_method");
    return !name || (strcmp(name, "synthetic") != 0 && strcmp(name, "fly") != 0) ||
           FAIL(error, "rejection_sample_method %s would change replies; leave it out", name);
}

static bool read_keys(struct speculative_config *config, struct error *error)
{
    const cJSON *root = config->root;
    struct speculation_options *options = &config->options;
    if (!cJSON_IsObject(root))
        return FAIL(error, "it must be a JSON object");
    if (!json_read_int32(root, "num_speculative_tokens", 0, INT32_MAX, &options->depth, error) ||
        !json_read_int32(root, "prompt_lookup_min", 1, INT32_MAX, &options->least_match, error) ||
        !json_read_string(root, "model", &config->model, error) ||
        !json_read_string(root, "revision", &config->revision, error) ||
        !json_read_string(root, "subfolder", &config->subfolder, error) ||
        !refuse_lossy_acceptance(root, error) || !read_quantization(config, error) ||
        !read_method(config, error))
        return false;
    options->depth = MIN(options->depth, SAMPLING_MAX_PROPOSALS);
    options->least_match = MIN(options->least_match, LOOKUP_LONGEST_MATCH);
    log_ignored_keys(root);
    return true;
}

bool speculative_config_read(struct speculative_config *config, const char *text, struct error *error)
{
    *config = (struct speculative_config){.options = {.depth = SAMPLING_MAX_PROPOSALS, .least_match = 1}};
    if (!text)
        return true;
    config->root = json_parse(text, strlen(text), error);
    if (config->root && read_keys(config, error))
        return true;
    error_prefix(error, FLAG);
    return false;
}

void speculative_config_free(struct speculative_config *config)
{
    cJSON_Delete(config->root);
    *config = (struct speculative_config){0};
}
