#include "launcher/option_parser.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "model/layout.h"

#define HELP_COLUMN 36
#define LONGEST_SPELLING 80

static bool applies(struct option_table table, const struct option *option)
{
    return option->name && ((option->commands ? option->commands : 1) & table.command);
}

bool option_rows_have(const struct option *rows, size_t count, const char *name)
{
    for (size_t i = 0; name && i < count; i++)
        if (rows[i].name && strcmp(rows[i].name, name) == 0)
            return true;
    return false;
}

static bool is_same_letter(char typed, char known)
{
    return (typed == '_' ? '-' : typed) == known;
}

/* An edit adds, drops or replaces a letter, or swaps two neighbours. */
size_t option_distance(const char *typed, size_t typed_length, const char *known)
{
    size_t length = strlen(known);
    size_t letters = length - strspn(known, "-");
    size_t most = letters < 3 ? 0 : letters < 8 ? 1 : letters < 16 ? 2 : 3;
    if (length >= LONGEST_SPELLING || typed_length > length + most || length > typed_length + most)
        return SIZE_MAX;
    size_t rows[3][LONGEST_SPELLING] = {0}; /* row i has the distances of the first i typed letters */
    for (size_t i = 0; i <= typed_length; i++) {
        size_t *row = rows[i % 3];
        const size_t *above = rows[(i + 2) % 3];
        for (size_t j = 0; j <= length; j++) {
            row[j] = i == 0 || j == 0 ? i + j
                                      : MIN(above[j - 1] + !is_same_letter(typed[i - 1], known[j - 1]),
                                            MIN(above[j], row[j - 1]) + 1);
            if (i > 1 && j > 1 && is_same_letter(typed[i - 1], known[j - 2]) &&
                is_same_letter(typed[i - 2], known[j - 1]))
                row[j] = MIN(row[j], rows[(i + 1) % 3][j - 2] + 1);
        }
    }
    return rows[typed_length % 3][length] <= most ? rows[typed_length % 3][length] : SIZE_MAX;
}

enum form {
    FORM_PLAIN,
    FORM_NEGATED,
    FORM_ALIAS,
    FORM_COUNT
};

/* Returns false if the option has no such form. */
static bool spell(const struct option *option, enum form form, char spelling[LONGEST_SPELLING])
{
    if ((form == FORM_NEGATED && option->type != OPTION_SWITCH) || (form == FORM_ALIAS && !option->alias))
        return false;
    static const char *const prefixes[FORM_COUNT] = {"--", "--no-", ""};
    snprintf(spelling, LONGEST_SPELLING, "%s%s", prefixes[form],
             form == FORM_ALIAS ? option->alias : option->name);
    return true;
}

const struct option *option_find(struct option_table table, const char *flag, size_t length, bool *negated,
                                 struct error *error)
{
    char nearest[LONGEST_SPELLING] = "";
    size_t least = SIZE_MAX;
    for (const struct option *option = table.options; option < table.options + table.count; option++) {
        for (enum form form = 0; applies(table, option) && form < FORM_COUNT; form++) {
            char spelling[LONGEST_SPELLING];
            if (!spell(option, form, spelling))
                continue;
            size_t distance = option_distance(flag, length, spelling);
            *negated = form == FORM_NEGATED;
            if (distance == 0)
                return option;
            /* The first two thirds of a long flag count as a near miss too. */
            if (length > 10 && 3 * length >= 2 * strlen(spelling) && strncmp(flag, spelling, length) == 0)
                distance = 1;
            if (distance < least) {
                least = distance;
                memcpy(nearest, spelling, sizeof nearest);
            }
        }
    }
    error_format(error, "unknown flag %.*s; %s%s%s--help lists them all", (int)length, flag,
                 *nearest ? "the nearest is " : "", nearest, *nearest ? ", and " : "");
    return NULL;
}

static bool parse_number(const char *text, bool suffixes, double *value)
{
    char *end;
    *value = strtod(text, &end);
    if (end == text)
        return false;
    static const char letters[] = "kmgtKMGT";
    const char *suffix = suffixes && *end ? strchr(letters, *end) : NULL;
    if (suffix) {
        bool decimal = suffix - letters < 4 || strcmp(end + 1, "B") == 0;
        *value = round(*value * pow(decimal ? 1000 : 1024, (double)((suffix - letters) % 4 + 1)));
        end++;
        end += strcmp(end, "iB") == 0 ? 2 : strcmp(end, "i") == 0 || strcmp(end, "B") == 0;
    }
    return *end == '\0';
}

static bool set_number(const struct option *option, const char *text, void *field, struct error *error)
{
    bool may_be_automatic = option->type == OPTION_AUTOMATIC || option->type == OPTION_BYTES;
    bool whole = option->type != OPTION_NUMBER;
    double value = 0;
    if (!may_be_automatic || (strcmp(text, "auto") != 0 && strcmp(text, "-1") != 0))
        if (!parse_number(text, whole, &value) || !(value >= option->lowest && value <= option->highest) ||
            (whole && value != floor(value)))
            return FAIL(error, "--%s is \"%s\"; it must be %s from %.16g to %.16g%s", option->name, text,
                        whole ? "an integer" : "a number", option->lowest, option->highest,
                        may_be_automatic ? ", or auto" : "");
    if (option->type == OPTION_NUMBER)
        *(double *)field = value;
    else if (option->type == OPTION_BYTES)
        *(int64_t *)field = (int64_t)value;
    else
        *(int32_t *)field = (int32_t)value;
    return true;
}

/* The place of `text` in "first|second|third=synonym", or -1. */
static int32_t find_word(const char *words, const char *text)
{
    int32_t index = 0;
    for (const char *word = words; *word;) {
        size_t length = strcspn(word, "|=");
        if (length == strlen(text) && strncmp(word, text, length) == 0)
            return index;
        index += word[length] == '|';
        word += length + (word[length] != '\0');
    }
    return -1;
}

static bool set_choice(const struct option *option, const char *text, int32_t *field, struct error *error)
{
    *field = find_word(option->value_name, text);
    return *field >= 0 ||
           FAIL(error, "--%s is \"%s\"; it must be one of %s", option->name, text, option->value_name);
}

static bool set_shares(const struct option *option, const char *text, struct shares *shares,
                       struct error *error)
{
    shares->count = 0;
    for (const char *next = text;; next++) {
        char *end;
        double share = strtod(next, &end);
        next = end + strspn(end, " ");
        if (!(share >= option->lowest && share <= option->highest) || (*next && *next != ',') ||
            shares->count == LAYOUT_MAX_SHARES)
            return FAIL(
                error,
                "--%s is \"%s\"; it must be up to %d positive numbers with commas between, such as 3,2,2",
                option->name, text, LAYOUT_MAX_SHARES);
        shares->items[shares->count++] = (float)share;
        if (!*next)
            return true;
    }
}

static bool set_switch(const struct option *option, const char *text, bool *field, struct error *error)
{
    *field = strcasecmp(text, "true") == 0;
    return *field || strcasecmp(text, "false") == 0 ||
           FAIL(error, "--%s is \"%s\"; it must be true or false", option->name, text);
}

bool option_takes_json(const struct option *option)
{
    return option->type == OPTION_TEXT && strcmp(option->value_name, "JSON") == 0;
}

static cJSON *parse_object(const struct option *option, const char *text, struct error *error)
{
    cJSON *root = json_parse(text, strlen(text), error);
    if (cJSON_IsObject(root))
        return root;
    if (root)
        error_format(error, "it must be a JSON object");
    error_prefix(error, "--%s", option->name);
    cJSON_Delete(root);
    return NULL;
}

static bool is_harmless(const struct option *option, const char *word)
{
    bool lists_the_harmful = *option->harmless == '!';
    return (find_word(option->harmless + lists_the_harmful, word) >= 0) != lists_the_harmful;
}

static bool check_harmless(const struct option *option, const char *text, struct error *error)
{
    if (!*option->harmless) /* the value may be a secret */
        return FAIL(error, "--%s is not supported: %s", option->name, option->help);
    if (!option_takes_json(option))
        return is_harmless(option, text) ||
               FAIL(error, "--%s %s is not supported: %s", option->name, text, option->help);
    cJSON *root = parse_object(option, text, error);
    bool ok = root;
    for (const cJSON *item = root ? root->child : NULL; ok && item; item = item->next)
        ok = is_harmless(option, item->string) ||
             FAIL(error, "--%s.%s is not supported: %s", option->name, item->string, option->help);
    cJSON_Delete(root);
    return ok;
}

static bool is_noted(const struct option_notes *notes, const struct option *option)
{
    for (int32_t i = 0; i < notes->count; i++)
        if (notes->items[i] == option)
            return true;
    return false;
}

static bool ignore(const struct option *option, const char *text, struct option_notes *notes,
                   struct error *error)
{
    bool on;
    if (option->type == OPTION_SWITCH) {
        if (!set_switch(option, text, &on, error))
            return false;
        text = on ? "true" : "false";
    }
    if (option->harmless && !check_harmless(option, text, error))
        return false;
    CHECK(notes->count < (int32_t)COUNT_OF(notes->items));
    if (!is_noted(notes, option))
        notes->items[notes->count++] = option;
    return true;
}

void *option_keep(void *block)
{
    static ARRAY(void *) kept;
    ARRAY_PUSH(&kept, block);
    return block;
}

bool option_set(const struct option *option, struct name_list values, void *target, struct error *error)
{
    void *field = (char *)target + option->field;
    const char *text = values.items[0];
    if (option->ignored)
        return ignore(option, text, field, error);
    switch (option->type) {
    case OPTION_SWITCH:
        return set_switch(option, text, field, error);
    case OPTION_CHOICE:
        return set_choice(option, text, field, error);
    case OPTION_SHARES:
        return set_shares(option, text, field, error);
    case OPTION_TEXT:
        *(const char **)field = text;
        return true;
    case OPTION_TEXTS:
        values.items = option_keep(memory_duplicate(values.items, (size_t)values.count, sizeof text));
        *(struct name_list *)field = values;
        return true;
    default:
        return set_number(option, text, field, error);
    }
}

static bool set_value(const struct option *option, const char *text, void *target, struct error *error)
{
    return option_set(option, (struct name_list){&text, 1}, target, error);
}

/* Sets the member at the path "key.inner" of the flag's object. `text` is parsed as JSON if possible, and is
 * otherwise taken as a string. */
static bool set_member(const struct option *option, char *path, const char *text, void *target,
                       struct error *error)
{
    const char *old = option->ignored ? NULL : *(const char **)((char *)target + option->field);
    cJSON *root = parse_object(option, old ? old : "{}", error);
    if (!root)
        return false;
    cJSON *object = root;
    for (char *key = strsep(&path, "."); key; key = strsep(&path, ".")) {
        cJSON *member = json_get(object, key);
        if (!path || !cJSON_IsObject(member)) {
            member = path ? cJSON_CreateObject() : json_parse(text, strlen(text), error);
            member = member ? member : cJSON_CreateString(text);
            cJSON_DeleteItemFromObjectCaseSensitive(object, key);
            CHECK(cJSON_AddItemToObject(object, key, member));
        }
        object = member;
    }
    struct buffer whole = {0};
    json_write_value(&whole, root);
    cJSON_Delete(root);
    return set_value(option, option_keep(buffer_release(&whole)), target, error);
}

static bool is_flag(const char *argument)
{
    return argument[0] == '-' && argument[1] != '\0' && !(argument[1] >= '0' && argument[1] <= '9');
}

/* Takes the flag at `*at` and its values, and leaves `*at` on the last of them. */
static bool take_flag(struct option_table table, int count, char **arguments, int *at, void *target,
                      struct error *error)
{
    const char *flag = arguments[*at];
    const char *value = strchr(flag, '=');
    size_t length = strcspn(flag, "=.");
    if (flag[1] == 'O' && length == 3 && !flag[length]) { /* as in -O3 */
        length = 2;
        value = flag + 1;
    }
    bool negated;
    const struct option *option = option_find(table, flag, length, &negated, error);
    if (!option)
        return false;
    if (flag[length] == '.' && !option_takes_json(option))
        return FAIL(error, "--%s takes no JSON, so no key can follow it after a dot", option->name);
    if (negated && value)
        return FAIL(error, "--no-%s takes no value", option->name);
    if (option->type == OPTION_SWITCH && !value)
        return set_value(option, negated ? "false" : "true", target, error);
    if (!value && (++*at == count || is_flag(arguments[*at])))
        return FAIL(error, "--%s needs a value: %s", option->name, option->value_name);
    const char *text = value ? value + 1 : arguments[*at];
    if (flag[length] == '.') {
        char *path = option_keep(memory_duplicate_string(flag + length + 1));
        return set_member(option, strsep(&path, "="), text, target, error);
    }
    if (value || option->type != OPTION_TEXTS)
        return set_value(option, text, target, error);

    struct name_list list = {(const char *const *)&arguments[*at], 1};
    for (; *at + 1 < count && !is_flag(arguments[*at + 1]); ++*at)
        list.count++;
    return option_set(option, list, target, error);
}

void option_set_defaults(struct option_table table, void *target)
{
    struct error error;
    for (const struct option *option = table.options; option < table.options + table.count; option++)
        if (option->name && option->fallback)
            CHECK(set_value(option, option->fallback, target, &error));
}

bool option_take_arguments(struct option_table table, int count, char **arguments, void *target,
                           const char **operand, struct error *error)
{
    for (int at = 0; at < count; at++) {
        if (is_flag(arguments[at])) {
            if (!take_flag(table, count, arguments, &at, target, error))
                return false;
        } else if (*operand) {
            return FAIL(error, "\"%s\" is one argument too many: the model is already \"%s\"", arguments[at],
                        *operand);
        } else {
            *operand = arguments[at];
        }
    }
    return true;
}

bool option_parse(struct option_table table, int count, char **arguments, void *target, const char **operand,
                  struct error *error)
{
    option_set_defaults(table, target);
    return option_take_arguments(table, count, arguments, target, operand, error);
}

bool option_is_equal(const struct option *option, const void *first, const void *second)
{
    first = (const char *)first + option->field;
    second = (const char *)second + option->field;
    if (option->ignored)
        return is_noted(first, option) == is_noted(second, option);
    /* Lists and texts are the same when their pointers are. */
    size_t size = option->type == OPTION_SWITCH                                 ? sizeof(bool)
                  : option->type == OPTION_BYTES                                ? sizeof(int64_t)
                  : option->type == OPTION_NUMBER                               ? sizeof(double)
                  : option->type == OPTION_TEXT || option->type == OPTION_TEXTS ? sizeof(void *)
                                                                                : sizeof(int32_t);
    return memcmp(first, second, size) == 0;
}

void option_print_help(struct option_table table, bool all, FILE *out)
{
    bool has_more = false;
    const char *heading = NULL;
    for (const struct option *option = table.options; option < table.options + table.count; option++) {
        heading = option->name ? heading : option->help;
        if (!applies(table, option))
            continue;
        if (option->ignored && !all) {
            has_more = true;
            continue;
        }
        if (heading)
            fprintf(out, "\n%s:\n", heading);
        heading = NULL;
        bool is_switch = option->type == OPTION_SWITCH;
        int width =
            fprintf(out, "  %s%s--%s%s%s", option->alias ? option->alias : "", option->alias ? ", " : "",
                    option->name, is_switch ? "" : " ", is_switch ? "" : option->value_name);
        if (width >= HELP_COLUMN - 1)
            fprintf(out, "\n%*s", HELP_COLUMN, "");
        else
            fprintf(out, "%*s", HELP_COLUMN - width, "");
        if (is_switch && option->fallback)
            fprintf(out, "%s (on; --no-%s)\n", option->help, option->name);
        else if (option->fallback)
            fprintf(out, "%s (%s)\n", option->help, option->fallback);
        else
            fprintf(out, "%s\n", option->help);
    }
    if (has_more)
        fputs("\nThe other flags of `vllm serve` have no effect, or are refused; --help=all says why.\n",
              out);
}
