/* RoPE's keys in config.json. transformers 4 writes rope_theta and rope_scaling; 5 writes rope_parameters. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "model/families/family.h"

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

static bool read_positive(const cJSON *object, const char *key, double *value, struct error *error)
{
    return json_read_number(object, key, FLT_MIN, FLT_MAX, value, error);
}

static bool require_positive(const cJSON *object, const char *key, double *value, struct error *error)
{
    if (!json_get(object, key))
        return FAIL(error, "the RoPE scaling needs %s", key);
    return read_positive(object, key, value, error);
}

static bool read_llama3(const cJSON *scaling, struct rope_config *rope, struct error *error)
{
    return require_positive(scaling, "factor", &rope->factor, error) &&
           require_positive(scaling, "low_freq_factor", &rope->few_turns, error) &&
           require_positive(scaling, "high_freq_factor", &rope->many_turns, error);
}

static double yarn_amplitude(double factor, double strength)
{
    return factor > 1 ? 0.1 * strength * log(factor) + 1 : 1;
}

static bool read_yarn(const cJSON *scaling, struct family_settings *settings, struct rope_config *rope,
                      struct error *error)
{
    double strength = 0;
    double strength_in_all = 0;
    rope->few_turns = 1;
    rope->many_turns = 32;
    rope->whole_bounds = true;
    if (!read_positive(scaling, "factor", &rope->factor, error) ||
        !read_positive(scaling, "beta_slow", &rope->few_turns, error) ||
        !read_positive(scaling, "beta_fast", &rope->many_turns, error) ||
        !json_read_bool(scaling, "truncate", &rope->whole_bounds, error) ||
        !json_read_number(scaling, "mscale", 0, FLT_MAX, &strength, error) ||
        !json_read_number(scaling, "mscale_all_dim", 0, FLT_MAX, &strength_in_all, error))
        return false;
    if (rope->base <= 1)
        return FAIL(error, "rope_theta is %g; YaRN needs more than 1", rope->base);
    rope->amplitude = yarn_amplitude(rope->factor, 1);
    if (strength > 0 && strength_in_all > 0)
        rope->amplitude =
            yarn_amplitude(rope->factor, strength) / yarn_amplitude(rope->factor, strength_in_all);
    /* People turn YaRN on by adding the scaling alone, and expect the longer context. */
    double stretched = MIN(rope->original_context * rope->factor, MODEL_MAX_CONTEXT);
    settings->max_context = MAX(settings->max_context, (int32_t)stretched);
    return read_positive(scaling, "attention_factor", &rope->amplitude, error);
}

static bool read_factors(const cJSON *scaling, const char *key, int32_t count, float *factors,
                         struct error *error)
{
    const cJSON *list = json_get(scaling, key);
    if (count > ROPE_MAX_FACTORS)
        return FAIL(error, "LongRoPE with %d frequencies is not supported; the most is %d", count,
                    ROPE_MAX_FACTORS);
    bool ok = cJSON_IsArray(list) && cJSON_GetArraySize(list) == count;
    for (const cJSON *item = ok ? list->child : NULL; ok && item; item = item->next) {
        ok = cJSON_IsNumber(item) && item->valuedouble >= FLT_MIN && item->valuedouble <= FLT_MAX;
        *factors++ = ok ? (float)item->valuedouble : 0;
    }
    return ok || FAIL(error, "%s must be a list of %d positive numbers", key, count);
}

static bool read_long_rope(const cJSON *scaling, const struct family_settings *settings,
                           struct rope_config *rope, struct error *error)
{
    int32_t frequencies = (settings->attention.head_size - settings->attention.unrotated) / 2;
    if (!read_positive(scaling, "factor", &rope->factor, error))
        return false;
    if (rope->factor > 1)
        rope->amplitude = sqrt(1 + log(rope->factor) / log(rope->original_context));
    return read_positive(scaling, "attention_factor", &rope->amplitude, error) &&
           read_factors(scaling, "short_factor", frequencies, rope->short_factors, error) &&
           read_factors(scaling, "long_factor", frequencies, rope->long_factors, error);
}

static bool read_type(const cJSON *scaling, bool is_phi3, enum rope_type *type, struct error *error)
{
    /* "dynamic" changes nothing within max_position_embeddings, and no sequence is longer. */
    static const struct {
        const char *name;
        enum rope_type type;
    } known[] = {{"default", ROPE_DEFAULT},
                 {"dynamic", ROPE_DEFAULT},
                 {"linear", ROPE_LINEAR},
                 {"llama3", ROPE_LLAMA3},
                 {"yarn", ROPE_YARN},
                 {"longrope", ROPE_LONG},
                 {"proportional", ROPE_PROPORTIONAL}};
    const char *name = "default";
    if (!json_read_string(scaling, "type", &name, error) ||
        !json_read_string(scaling, "rope_type", &name, error))
        return false;
    if (is_phi3 && (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
        name = "longrope";
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (strcmp(name, known[i].name) == 0) {
            *type = known[i].type;
            return true;
        }
    }
    return FAIL(error,
                "RoPE type %s is not supported; supported: default, dynamic, linear, llama3, yarn, longrope, "
                "proportional",
                name);
}

static bool set_rotated_share(struct family_settings *settings, double share, struct error *error)
{
    int32_t rotated = (int32_t)(settings->attention.head_size * share);
    settings->attention.unrotated = settings->attention.head_size - rotated;
    if (settings->attention.unrotated > 0 && settings->rotated_share == 0)
        return FAIL(error, "partial_rotary_factor %g is not supported in this architecture", share);
    return (rotated > 0 && rotated % 2 == 0) ||
           FAIL(error, "partial_rotary_factor %g leaves %d elements to rotate; that must be even, and not 0",
                share, rotated);
}

static double default_share(const struct family_settings *settings)
{
    return settings->rotated_share > 0 ? settings->rotated_share : 1;
}

bool config_read_one_rope(const cJSON *config, const char *base_key, const cJSON *parameters,
                          const cJSON *scaling, struct family_settings *settings, struct rope_config *rope,
                          struct error *error)
{
    if ((parameters && !cJSON_IsObject(parameters)) || (scaling && !cJSON_IsObject(scaling)))
        return FAIL(error, "rope_scaling and rope_parameters must be objects");
    if (!scaling || !scaling->child)
        scaling = parameters;
    double share = default_share(settings);
    const cJSON *const places[] = {config, parameters, scaling};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (!read_positive(places[i], i == 0 ? base_key : "rope_theta", &rope->base, error) ||
            !json_read_number(places[i], "partial_rotary_factor", 0, 1, &share, error))
            return false;

    bool is_phi3 = rope->original_context > 0;
    if (!is_phi3)
        rope->original_context = settings->max_context;
    rope->turning_share = share;
    if (!read_type(scaling, is_phi3, &rope->type, error) ||
        !set_rotated_share(settings, rope->type == ROPE_PROPORTIONAL ? 1 : share, error) ||
        !json_read_int32(is_phi3 ? config : scaling, ORIGINAL_CONTEXT, 2, MODEL_MAX_CONTEXT,
                         &rope->original_context, error))
        return false;
    /* The top-level key wins, unless each type of layer has a RoPE of its own. */
    if (!settings->has_sliding_rope && rope->type != ROPE_DEFAULT && rope->type != ROPE_LINEAR &&
        !json_read_int32(config, ORIGINAL_CONTEXT, 2, MODEL_MAX_CONTEXT, &rope->original_context, error))
        return false;
    rope->amplitude = 1;
    rope->factor = (double)settings->max_context / rope->original_context;
    switch (rope->type) {
    case ROPE_LINEAR:
        return require_positive(scaling, "factor", &rope->factor, error);
    case ROPE_PROPORTIONAL:
        rope->factor = 1;
        return read_positive(scaling, "factor", &rope->factor, error);
    case ROPE_LLAMA3:
        return read_llama3(scaling, rope, error);
    case ROPE_YARN:
        return read_yarn(scaling, settings, rope, error);
    case ROPE_LONG:
        return read_long_rope(scaling, settings, rope, error);
    default:
        return true;
    }
}

/* When rope_scaling is present, transformers ignores all of rope_parameters. This fails if that would change
 * the value of `key`. */
static bool check_kept(const cJSON *config, const char *key, double fallback, struct error *error)
{
    const cJSON *scaling = json_get(config, "rope_scaling");
    const cJSON *dropped = json_get(json_get(config, "rope_parameters"), key);
    if (!scaling || !scaling->child || json_get(scaling, key) || !cJSON_IsNumber(dropped))
        return true;
    double taken = cJSON_IsNumber(json_get(config, key)) ? json_get(config, key)->valuedouble : fallback;
    return taken == dropped->valuedouble ||
           FAIL(error,
                "rope_parameters has %s %g, but beside rope_scaling transformers takes %g; put all of RoPE's "
                "keys in one of the two",
                key, dropped->valuedouble, taken);
}

bool config_read_rope(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *parameters = json_get(config, "rope_parameters");
    if (json_get(parameters, "full_attention") || json_get(parameters, "sliding_attention"))
        return FAIL(error, "rope_parameters for each layer type are not supported in this architecture");
    return check_kept(config, "rope_theta", settings->rope.base, error) &&
           check_kept(config, "partial_rotary_factor", default_share(settings), error) &&
           config_read_one_rope(config, "rope_theta", parameters, json_get(config, "rope_scaling"), settings,
                                &settings->rope, error);
}

const cJSON *config_rope_scaling(const cJSON *config)
{
    const cJSON *scaling = json_get(config, "rope_scaling");
    return scaling && scaling->child ? scaling : json_get(config, "rope_parameters");
}

bool config_read_rope_or(const cJSON *config, const char *scaling, struct family_settings *settings,
                         struct error *error)
{
    if (config_rope_scaling(config))
        return config_read_rope(config, settings, error);
    cJSON *parameters = json_parse(scaling, strlen(scaling), error);
    bool ok = parameters &&
              config_read_one_rope(config, "rope_theta", parameters, NULL, settings, &settings->rope, error);
    cJSON_Delete(parameters);
    return ok;
}

bool config_read_two_ropes(const cJSON *config, struct family_settings *settings, struct error *error)
{
    const cJSON *ropes = config_rope_scaling(config);
    const cJSON *full = json_get(ropes, "full_attention");
    const cJSON *sliding = json_get(ropes, "sliding_attention");
    if (ropes && (!full || !sliding))
        return FAIL(error, "rope_parameters must have the keys full_attention and sliding_attention");
    if (!config_read_one_rope(NULL, "", sliding, NULL, settings, &settings->sliding_rope, error))
        return false;
    int32_t unrotated = settings->attention.unrotated;
    if (!config_read_one_rope(NULL, "", full, NULL, settings, &settings->rope, error))
        return false;
    if (settings->attention.unrotated != unrotated)
        return FAIL(error, "a partial_rotary_factor that differs between the layer types is not supported");
    return (settings->rope.type != ROPE_LONG && settings->sliding_rope.type != ROPE_LONG) ||
           FAIL(error, "longrope is not supported in this architecture");
}
