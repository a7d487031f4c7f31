#include "coordinator/text/grammar/scalars.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/text/grammar/network.h"
#include "coordinator/text/grammar/numerals.h"
#include "coordinator/text/grammar/regex.h"

#define DATE                                                                                                \
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|" \
    "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29)"
#define HOURS_MINUTES "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME HOURS_MINUTES ":[0-5][0-9](\\.[0-9]{1,6})?(Z|[+-]" HOURS_MINUTES ")"
#define SHORTEST_FRACTION "-?[0-9]+\\.[0-9]*[1-9]"
#define SOME "[0-9]{1,4}"
#define DURATION_TIME "T(" SOME "H(" SOME "M(" SOME "S)?)?|" SOME "M(" SOME "S)?|" SOME "S)"
#define DURATION_DATE "(" SOME "Y(" SOME "M(" SOME "D)?)?|" SOME "M(" SOME "D)?|" SOME "D)"
#define LABEL "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,20}){0,2}"
#define DOMAIN "(" LABEL "\\.){1,3}[a-zA-Z]{2,12}"
#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(most_colons) "(" GROUP "(:" GROUP "){0," #most_colons "})?"
#define IPV6                                                                                                 \
    "(" GROUP "(:" GROUP                                                                                     \
    "){7}|::" GROUPS(6) "|" GROUPS(0) "::" GROUPS(5) "|" GROUPS(1) "::" GROUPS(4) "|" GROUPS(2) "::" GROUPS( \
        3) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(4) "::" GROUPS(1) "|" GROUPS(5) "::" GROUPS(0) "|" GROUPS(6) "::)"
#define URI_TEXT "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%" HEX HEX ")*"
#define URI \
    "[a-z][a-z0-9+.-]{0,15}://(localhost|" DOMAIN ")(:[1-9][0-9]{0,3})?([/?]" URI_TEXT ")?(#" URI_TEXT ")?"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

/* Each pattern covers the common forms of its format. Any other format is an annotation. */
static const char *const formats[][2] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", "P(" SOME "W|" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME ")"},
    {"email", "[a-zA-Z0-9_+-]{1,20}(\\.[a-zA-Z0-9_+-]{1,20}){0,2}@" DOMAIN},
    {"hostname", LABEL "(\\." LABEL "){0,3}"},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"ipvanyaddress", IPV4 "|" IPV6},
    {"uri", URI},
    {"uri-reference", URI "|(/[a-zA-Z0-9._~-]+)+"},
    {"uuid", UUID(HEX, HEX)},
    {"uuid4", UUID("4", "[89abAB]")},
    {"uuid1", UUID("1", "[89abAB]")},
    {"uuid3", UUID("3", "[89abAB]")},
    {"uuid5", UUID("5", "[89abAB]")},
    {"uuid7", UUID("7", "[89abAB]")},
};

static bool narrow_to_pattern(struct dfa *dfa, const char *pattern, enum regex_extent extent,
                              struct budget *budget)
{
    struct dfa other = {0};
    bool ok =
        regex_compile(&other, pattern, extent, REGEX_NARROW, budget) && dfa_intersect(dfa, &other, budget);
    if (!ok)
        error_prefix(budget->error, extent == REGEX_ANYWHERE ? "pattern" : "format");
    dfa_free(&other);
    return ok;
}

static bool narrow_to_format(struct dfa *dfa, const char *name, struct budget *budget)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strcmp(name, formats[i][0]) == 0)
            return narrow_to_pattern(dfa, formats[i][1], REGEX_WHOLE, budget);
    return true;
}

/* Takes out the strings that a negation's clause rules out. */
static bool subtract_strings(struct dfa *dfa, const struct clause *clause, struct budget *budget)
{
    const cJSON *unlike = clause->keywords[KEY_UNLIKE];
    const cJSON *value;
    struct value_list values = {0};
    cJSON_ArrayForEach(value, clause->keywords[KEY_EXCEPT]) ARRAY_PUSH(&values, value);
    struct dfa other = {0};
    bool ok = (values.count == 0 ||
               (scalars_listed_strings(&values, &other, budget) && dfa_subtract(dfa, &other, budget))) &&
              (!unlike || (regex_compile(&other, unlike->valuestring, REGEX_ANYWHERE, REGEX_WIDE, budget) &&
                           dfa_subtract(dfa, &other, budget)));
    dfa_free(&other);
    free(values.items);
    return ok;
}

bool scalars_strings(struct schema *schema, const struct clause_list *clauses, struct dfa *dfa)
{
    dfa_of_any_text(dfa);
    for (size_t i = 0; i < clauses->count; i++) {
        const cJSON *pattern = clauses->items[i]->keywords[KEY_PATTERN];
        const cJSON *format = clauses->items[i]->keywords[KEY_FORMAT];
        if ((pattern && !narrow_to_pattern(dfa, pattern->valuestring, REGEX_ANYWHERE, schema->budget)) ||
            (format && !narrow_to_format(dfa, format->valuestring, schema->budget)) ||
            !subtract_strings(dfa, clauses->items[i], schema->budget))
            return schema_blame(schema, clauses->items[i]);
    }
    return true;
}

static bool subtract_numerals(struct dfa *dfa, const struct clause *clause, struct budget *budget)
{
    const cJSON *factor = clause->keywords[KEY_NO_MULTIPLE_OF];
    const cJSON *except = clause->keywords[KEY_EXCEPT];
    struct dfa other = {0};
    struct dfa below = {0};
    bool ok = !factor || (numerals_multiple_of(&other, factor, budget) && dfa_subtract(dfa, &other, budget));
    for (const cJSON *value = except ? except->child : NULL; ok && value; value = value->next)
        ok = !isfinite(cJSON_GetNumberValue(value)) ||
             (numerals_beyond(&other, value, 1, true, budget) &&
              numerals_beyond(&below, value, -1, true, budget) && dfa_intersect(&other, &below, budget) &&
              dfa_subtract(dfa, &other, budget));
    dfa_free(&other);
    dfa_free(&below);
    return ok;
}

static bool narrow_numerals(struct schema *schema, const struct clause_list *clauses, struct dfa *dfa)
{
    static const enum keyword keys[] = {KEY_MINIMUM, KEY_EXCLUSIVE_MINIMUM, KEY_MAXIMUM,
                                        KEY_EXCLUSIVE_MAXIMUM, KEY_MULTIPLE_OF};
    struct dfa other = {0};
    bool ok = true;
    for (size_t i = 0; i < clauses->count; i++)
        for (size_t k = 0; ok && k < COUNT_OF(keys); k++) {
            enum keyword key = keys[k];
            bool is_lower_bound = key == KEY_MINIMUM || key == KEY_EXCLUSIVE_MINIMUM;
            const cJSON *number = clauses->items[i]->keywords[key];
            if (!number)
                continue;
            ok = key == KEY_MULTIPLE_OF
                     ? numerals_multiple_of(&other, number, schema->budget)
                     : numerals_beyond(&other, number, is_lower_bound ? 1 : -1,
                                       key == KEY_MINIMUM || key == KEY_MAXIMUM, schema->budget);
            ok =
                (ok && dfa_intersect(dfa, &other, schema->budget)) || schema_blame(schema, clauses->items[i]);
        }
    for (size_t i = 0; ok && i < clauses->count; i++)
        ok = subtract_numerals(dfa, clauses->items[i], schema->budget);
    dfa_free(&other);
    return ok;
}

static const struct clause *first_to_constrain(const struct clause_list *clauses, unsigned types)
{
    for (size_t i = 0; i < clauses->count; i++)
        if (clauses->items[i]->constrained & types)
            return clauses->items[i];
    return NULL;
}

bool scalars_numbers(struct schema *schema, const struct clause_list *clauses, bool canonical,
                     struct dfa *dfa)
{
    bool fractions = clauses->types & TYPE_FRACTION;
    bool integers = clauses->types & TYPE_INTEGER;
    if (fractions && integers && !canonical && !first_to_constrain(clauses, TYPE_NUMBER))
        return regex_compile(dfa, "-?(0|[1-9][0-9]{0,19})(\\.[0-9]{1,20})?([eE][+-]?[0-9]{1,2})?",
                             REGEX_WHOLE, REGEX_NARROW, schema->budget);
    const char *form = !integers   ? SHORTEST_FRACTION
                       : canonical ? "0|-?[1-9][0-9]*|" SHORTEST_FRACTION
                                   : NULL;
    return numerals_plain(dfa, fractions, schema->budget) &&
           (!form || narrow_to_pattern(dfa, form, REGEX_WHOLE, schema->budget)) &&
           narrow_numerals(schema, clauses, dfa);
}

static bool string_fits(const struct clause_list *clauses, const struct dfa *strings, const char *text)
{
    uint32_t least;
    uint32_t most;
    clauses_count_bounds(clauses, KEY_MIN_LENGTH, &least, &most);
    size_t length = 0;
    for (const char *at = text; *at; packed_next(&at))
        length++;
    return length >= least && length <= most && dfa_matches(strings, text);
}

static bool number_fits(const struct dfa *numerals, const cJSON *number, struct budget *budget)
{
    struct buffer text = {0};
    numeral_write(&text, number);
    bool fits = dfa_matches(numerals, text.data);
    budget->left -= 200 * (int64_t)text.length;
    buffer_free(&text);
    return fits;
}

bool scalars_filter(struct schema *schema, const struct clause_list *clauses, struct value_list *values)
{
    unsigned types = 0;
    for (size_t i = 0; i < values->count; i++)
        types |= type_of_value(values->items[i]);
    const struct clause *structural = first_to_constrain(clauses, types & (TYPE_ARRAY | TYPE_OBJECT));
    if (structural) {
        error_format(schema->budget->error,
                     "an array or object in enum or const is not supported beside other keywords for it");
        return schema_blame(schema, structural);
    }

    struct dfa strings = {0};
    struct dfa numerals = {0};
    dfa_of_any_text(&numerals);
    bool checks_numbers = first_to_constrain(clauses, types & TYPE_NUMBER);
    bool ok = (!(types & TYPE_STRING) || scalars_strings(schema, clauses, &strings)) &&
              (!checks_numbers || narrow_numerals(schema, clauses, &numerals));
    size_t kept = 0;
    for (size_t i = 0; ok && i < values->count; i++) {
        const cJSON *value = values->items[i];
        if (cJSON_IsString(value)
                ? string_fits(clauses, &strings, value->valuestring)
                : !checks_numbers || !cJSON_IsNumber(value) || number_fits(&numerals, value, schema->budget))
            values->items[kept++] = value;
        ok = budget_spend(schema->budget, 8 + (cJSON_IsString(value) ? 2 * strlen(value->valuestring) : 0));
    }
    values->count = kept;
    dfa_free(&strings);
    dfa_free(&numerals);
    return ok && budget_spend(schema->budget, 0);
}

bool scalars_listed_strings(const struct value_list *values, struct dfa *dfa, struct budget *budget)
{
    const char **texts = memory_new(values->count, sizeof *texts);
    size_t count = 0;
    for (size_t i = 0; i < values->count; i++)
        if (cJSON_IsString(values->items[i]))
            texts[count++] = values->items[i]->valuestring;
    bool ok = dfa_of_texts(dfa, texts, count, budget);
    free(texts);
    return ok;
}

bool scalars_listed_others(const struct value_list *values, bool canonical, struct dfa *dfa,
                           struct budget *budget)
{
    struct text_list texts = {0};
    for (size_t i = 0; i < values->count; i++) {
        const cJSON *value = values->items[i];
        struct buffer text = {0};
        if (canonical && cJSON_IsNumber(value))
            numeral_write(&text, value->valuedouble == 0 ? &(cJSON){.type = cJSON_Number} : value);
        else if (!cJSON_IsString(value))
            json_write_value(&text, value);
        if (text.data)
            ARRAY_PUSH(&texts, text.data);
    }
    bool ok = dfa_of_texts(dfa, (const char **)texts.items, texts.count, budget);
    for (size_t i = 0; i < texts.count; i++)
        free(texts.items[i]);
    free(texts.items);
    return ok;
}

bool scalars_words(unsigned types, bool in_python_too, struct dfa *dfa, struct budget *budget)
{
    static const char *const words[] = {"null", "true", "false", "None", "True", "False"};
    const char *allowed[COUNT_OF(words)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(words) / (in_python_too ? 1 : 2); i++)
        if (types & (i % 3 == 0 ? TYPE_NULL : TYPE_BOOLEAN))
            allowed[count++] = words[i];
    return dfa_of_texts(dfa, allowed, count, budget);
}

/* Makes the automaton of one alternative. `values` is an empty list for it to use. */
typedef bool alternative_texts(struct schema *schema, struct clause_list *clauses, struct value_list *values,
                               struct dfa *dfa);

static bool unite_alternatives(struct schema *schema, const struct id_list *alternatives,
                               alternative_texts *texts_of, struct dfa *dfa)
{
    struct dfa own = {0};
    bool ok = dfa_of_texts(dfa, NULL, 0, schema->budget);
    for (size_t i = 0; ok && i < alternatives->count; i++) {
        struct clause_list clauses = schema_clauses(schema, alternatives->items[i]);
        struct value_list values = {0};
        ok = texts_of(schema, &clauses, &values, &own) && dfa_unite(dfa, &own, schema->budget);
        free(values.items);
        free(clauses.items);
    }
    dfa_free(&own);
    return ok;
}

static bool others_of_alternative(struct schema *schema, struct clause_list *clauses,
                                  struct value_list *values, struct dfa *dfa)
{
    struct budget *budget = schema->budget;
    clauses->types &= TYPE_NULL | TYPE_BOOLEAN | TYPE_NUMBER;
    if (clauses_list_values(clauses, values, budget))
        return scalars_filter(schema, clauses, values) && scalars_listed_others(values, true, dfa, budget);
    struct dfa numbers = {0};
    bool ok = scalars_words(clauses->types, false, dfa, budget) &&
              (!(clauses->types & TYPE_NUMBER) ||
               (scalars_numbers(schema, clauses, true, &numbers) && dfa_unite(dfa, &numbers, budget)));
    dfa_free(&numbers);
    return ok;
}

bool scalars_other_than_strings(struct schema *schema, const struct id_list *alternatives, struct dfa *dfa)
{
    return unite_alternatives(schema, alternatives, others_of_alternative, dfa);
}

static bool narrow_to_lengths(struct dfa *dfa, const struct clause_list *clauses, struct budget *budget)
{
    uint32_t least;
    uint32_t most;
    clauses_count_bounds(clauses, KEY_MIN_LENGTH, &least, &most);
    uint32_t last = most == COUNT_UNBOUNDED ? least : most;
    if (!budget_spend(budget, 16 * (size_t)last))
        return false;
    struct dfa lengths = {0};
    for (uint32_t length = 0; length <= last; length++) {
        dfa_add_state(&lengths, length >= least);
        if (length < most)
            dfa_add_edge(&lengths, 0, LAST_CODE_POINT, length + (length < last));
    }
    bool ok = dfa_intersect(dfa, &lengths, budget);
    dfa_free(&lengths);
    return ok;
}

static bool names_of_alternative(struct schema *schema, struct clause_list *clauses,
                                 struct value_list *values, struct dfa *dfa)
{
    struct budget *budget = schema->budget;
    clauses->types &= TYPE_STRING;
    if (!clauses->types || clauses_list_values(clauses, values, budget))
        return scalars_filter(schema, clauses, values) && scalars_listed_strings(values, dfa, budget);
    return scalars_strings(schema, clauses, dfa) && narrow_to_lengths(dfa, clauses, budget);
}

bool scalars_names(struct schema *schema, const struct id_list *alternatives, struct dfa *dfa)
{
    return unite_alternatives(schema, alternatives, names_of_alternative, dfa);
}
