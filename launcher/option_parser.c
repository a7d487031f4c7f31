#include "launcher/option_parser.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/layout.h"
#include "common/memory.h"
#include "common/name_list.h"
#include "common/numbers.h"

#define HELP_COLUMN 36

static bool applies(struct option_table table, const struct option *option)
{
    return option->name && ((option->commands ? option->commands : 1) & table.command);
}

size_t option_distance(const char *typed, size_t typed_length, const char *known)
{
    size_t length = strlen(known);
    size_t *row = memory_new(length + 1, sizeof *row);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; i < typed_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < length; j++) {
            size_t replaced = diagonal + ((typed[i] == '_' ? '-' : typed[i]) != known[j]);
            diagonal = row[j + 1];
            row[j + 1] = MIN(replaced, MIN(row[j], row[j + 1]) + 1);
        }
    }
    size_t distance = row[length];
    free(row);
    return distance;
}

static const struct option *find_option(struct option_table table, const char *flag, size_t length,
                                        bool *negated, struct error *error)
{
    char nearest[80] = "";
    size_t least = SIZE_MAX;
    for (const struct option *option = table.options; option < table.options + table.count; option++) {
        for (int form = 0; applies(table, option) && form < 3; form++) {
            char spelling[sizeof nearest];
            if ((form == 1 && option->type != OPTION_SWITCH) || (form == 2 && !option->alias))
                continue;
            snprintf(spelling, sizeof spelling, "%s%s",
                     form == 0   ? "--"
                     : form == 1 ? "--no-"
                                 : "",
                     form == 2 ? option->alias : option->name);
            size_t distance = option_distance(flag, length, spelling);
            *negated = form == 1;
            if (distance == 0)
                return option;
            /* The beginning of a flag is nearer to it than its length suggests. */
            if (length > 4 && strncmp(flag, spelling, length) == 0)
                distance = 1;
            if (distance < least) {
                least = distance;
                memcpy(nearest, spelling, sizeof nearest);
            }
        }
    }
    error_format(error, "unknown flag %.*s; the nearest is %s, and --help lists them all", (int)length, flag,
                 nearest);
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

static bool set_choice(const struct option *option, const char *text, int32_t *field, struct error *error)
{
    int32_t index = 0;
    for (const char *word = option->value_name; *word;) {
        size_t length = strcspn(word, "|=");
        if (length == strlen(text) && strncmp(word, text, length) == 0) {
            *field = index;
            return true;
        }
        index += word[length] == '|';
        word += length + (word[length] != '\0');
    }
    return FAIL(error, "--%s is \"%s\"; it must be one of %s", option->name, text, option->value_name);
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

static bool set_value(const struct option *option, const char *text, void *target, struct error *error)
{
    void *field = (char *)target + option->field;
    switch (option->type) {
    case OPTION_SWITCH:
        *(bool *)field = strcasecmp(text, "true") == 0;
        return *(bool *)field || strcasecmp(text, "false") == 0 ||
               FAIL(error, "--%s is \"%s\"; it must be true or false", option->name, text);
    case OPTION_CHOICE:
        return set_choice(option, text, field, error);
    case OPTION_SHARES:
        return set_shares(option, text, field, error);
    case OPTION_TEXT:
        *(const char **)field = text;
        return true;
    default:
        return set_number(option, text, field, error);
    }
}

static bool is_flag(const char *argument)
{
    return argument[0] == '-' && argument[1] != '\0' && !(argument[1] >= '0' && argument[1] <= '9');
}

/* Takes the flag at `*at` and its values, and leaves `*at` on the last of them. */
static bool take_flag(struct option_table table, int count, char **arguments, int *at, void *target,
                      struct error *error)
{
    char *flag = arguments[*at];
    char *value = strchr(flag, '=');
    bool negated;
    const struct option *option = find_option(table, flag, strcspn(flag, "="), &negated, error);
    if (!option)
        return false;
    if (negated && value)
        return FAIL(error, "--no-%s takes no value", option->name);
    if (option->type == OPTION_SWITCH && !value)
        return set_value(option, negated ? "false" : "true", target, error);
    if (value)
        arguments[*at] = value + 1;
    else if (++*at == count || is_flag(arguments[*at]))
        return FAIL(error, "--%s needs a value: %s", option->name, option->value_name);
    if (option->type != OPTION_TEXTS)
        return set_value(option, arguments[*at], target, error);

    struct name_list *list = (struct name_list *)((char *)target + option->field);
    *list = (struct name_list){(const char *const *)&arguments[*at], 1};
    for (; !value && *at + 1 < count && !is_flag(arguments[*at + 1]); ++*at)
        list->count++;
    return true;
}

bool option_parse(struct option_table table, int count, char **arguments, void *target, const char **operand,
                  struct error *error)
{
    for (const struct option *option = table.options; option < table.options + table.count; option++)
        if (option->name && option->fallback)
            CHECK(set_value(option, option->fallback, target, error));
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

bool option_is_equal(const struct option *option, const void *first, const void *second)
{
    /* Lists and texts are the same when their pointers are. */
    size_t size = option->type == OPTION_SWITCH                                 ? sizeof(bool)
                  : option->type == OPTION_BYTES                                ? sizeof(int64_t)
                  : option->type == OPTION_NUMBER                               ? sizeof(double)
                  : option->type == OPTION_TEXT || option->type == OPTION_TEXTS ? sizeof(void *)
                                                                                : sizeof(int32_t);
    return memcmp((const char *)first + option->field, (const char *)second + option->field, size) == 0;
}

void option_print_help(struct option_table table, FILE *out)
{
    const char *heading = NULL;
    for (const struct option *option = table.options; option < table.options + table.count; option++) {
        heading = option->name ? heading : option->help;
        if (!applies(table, option))
            continue;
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
}
