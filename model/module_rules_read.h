/* Builds the rules of module_rules.h from the lists in a config. A name that finds no room is left out, which
 * only makes an estimate less exact. */
#pragma once

#include "base/hash.h"
#include "base/json.h"
#include "model/module_rules.h"

static inline void module_rules_add(struct module_rules *rules, const char *name, bool is_regex,
                                    enum weight_format format)
{
    struct module_rule added = {.is_regex = is_regex, .format = format};
    /* Configs also list their norms, which are never quantized. */
    if (strlen(name) >= sizeof added.pattern || (!is_regex && strstr(name, "norm")))
        return;
    int32_t layer = -1;
    if (is_regex)
        memcpy(added.pattern, name, strlen(name));
    else
        layer = module_fold_numbers(name, added.pattern);
    struct module_rule *rule = rules->rules;
    struct module_rule *end = rule + rules->count;
    while (rule < end && (rule->format != format || rule->is_regex != is_regex ||
                          strcmp(rule->pattern, added.pattern) != 0))
        rule++;
    if (rule == rules->rules + MODULE_MAX_RULES || layer >= MODULE_RULE_LAYERS)
        return;
    if (rule == end)
        rules->rules[rules->count++] = added;
    if (layer >= 0)
        rule->layers[layer / 8] |= (uint8_t)(1U << layer % 8);
    rules->hash = hash_bytes(hash_bytes(rules->hash, name, strlen(name) + 1), &format, sizeof format);
}

/* In a list, "re:" begins a regular expression, and "Linear" stands for all other modules. */
static inline void module_rules_add_list(struct module_rules *rules, const cJSON *list,
                                         enum weight_format format)
{
    for (const cJSON *item = cJSON_IsArray(list) ? list->child : NULL; item; item = item->next) {
        if (!cJSON_IsString(item))
            continue;
        bool is_regex = strncmp(item->valuestring, "re:", 3) == 0;
        if (strcmp(item->valuestring, "Linear") == 0)
            rules->others = format;
        else
            module_rules_add(rules, item->valuestring + (is_regex ? 3 : 0), is_regex, format);
    }
}

/* The modules that stay in floats, under any of the keys that libraries have for them. */
static inline void module_rules_add_exclusions(struct module_rules *rules, const cJSON *object)
{
    static const char *const keys[] = {"ignore", "exclude_modules", "ignored_layers",
                                       "modules_to_not_convert", "llm_int8_skip_modules"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        module_rules_add_list(rules, json_get(object, keys[i]), WEIGHT_FLOAT);
}
