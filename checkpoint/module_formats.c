#include "checkpoint/module_formats.h"

#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/hash.h"

/* A layer's experts ask about the same few names, hundreds of times in a row. */
#define REMEMBERED 4

/* An expression that does not compile matches nothing. */
static bool regex_matches(const char *pattern, const char *name)
{
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &code, &offset, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    bool matches = compiled && pcre2_match(compiled, (PCRE2_SPTR)name, strlen(name), 0, 0, match, NULL) >= 0;
    pcre2_match_data_free(match);
    pcre2_code_free(compiled);
    return matches;
}

/* Tries each run of whole parts, so that "mlp.gate" does not catch "mlp.gate_proj". */
static bool matches_some_parts(const char *pattern, char *name)
{
    bool matches = false;
    for (char *end = name; !matches && *end;) {
        end += 1 + strcspn(end + 1, ".");
        char after = *end;
        *end = '\0';
        for (const char *start = name; !matches && start < end; start += strcspn(start, ".") + 1)
            matches = fnmatch(pattern, start, 0) == 0;
        *end = after;
    }
    return matches;
}

static bool rule_matches(const struct module_rule *rule, const char *name)
{
    if (rule->is_regex)
        return regex_matches(rule->pattern, name);
    char copy[MODULE_PATTERN_BYTES];
    if (strlen(name) >= sizeof copy)
        return false;
    if (!strchr(rule->pattern, MODULE_LAYER_MARK))
        return matches_some_parts(rule->pattern, memcpy(copy, name, strlen(name) + 1));
    int32_t layer = module_fold_numbers(name, copy);
    return layer >= 0 && layer < MODULE_RULE_LAYERS && rule->layers[layer / 8] >> layer % 8 & 1 &&
           matches_some_parts(rule->pattern, copy);
}

/* The number of rules if none matches. */
static int32_t first_match(const struct module_rules *rules, const char *const *names, int count)
{
    for (int32_t rule = 0; rule < rules->count; rule++)
        for (int i = 0; i < count; i++)
            if (rule_matches(&rules->rules[rule], names[i]))
                return rule;
    return rules->count;
}

enum weight_format module_format(const struct module_rules *rules, const char *const *names, int count,
                                 enum weight_format otherwise)
{
    static _Thread_local struct {
        uint64_t keys[REMEMBERED];
        int32_t matches[REMEMBERED];
        int next;
    } recent;
    uint64_t key = rules->hash;
    for (int i = 0; i < count; i++)
        key = hash_bytes(key, names[i], strlen(names[i]) + 1);
    int place = 0;
    while (place < REMEMBERED && recent.keys[place] != key)
        place++;
    if (place == REMEMBERED) {
        place = recent.next;
        recent.next = (place + 1) % REMEMBERED;
        recent.keys[place] = key;
        recent.matches[place] = first_match(rules, names, count);
    }
    return recent.matches[place] < rules->count ? rules->rules[recent.matches[place]].format : otherwise;
}
