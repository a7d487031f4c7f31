/* The methods of Python's strings, dicts and lists. The sandbox hides those that would change their value. */
#include "base/numbers.h"
#include "coordinator/text/jinja/builtin.h"

static struct text string_argument(const struct call *call, int index)
{
    return jinja_expect_string(call->context, call->arguments[index]);
}

static struct text separator_argument(const struct call *call)
{
    struct text separator = string_argument(call, 0);
    if (separator.length == 0)
        jinja_fail(call->context, "a separator is empty; it needs at least one character");
    return separator;
}

/* Markup escapes the strings that are put into it. */
static struct text inserted_text(const struct call *call, struct value value)
{
    struct text text = jinja_expect_string(call->context, value);
    return call->self.markup && !value.markup ? jinja_escape_html(call->context, text) : text;
}

static struct value strip(const struct call *call)
{
    bool chosen = is_given(call->arguments[0]);
    struct text characters = chosen ? string_argument(call, 0) : TEXT("");
    return like_self(call, jinja_strip(call->context, call->self.text, chosen ? &characters : NULL,
                                       (enum side)call->variant));
}

static struct value change_case(const struct call *call)
{
    return like_self(call,
                     jinja_change_case(call->context, call->self.text, (enum letter_case)call->variant));
}

static struct value has_case(const struct call *call)
{
    return boolean_value(jinja_has_case(call->context, call->self.text, (enum letter_case)call->variant));
}

enum character_class {
    CLASS_LETTER,
    CLASS_DECIMAL,
    CLASS_DIGIT,
    CLASS_ALPHANUMERIC,
    CLASS_SPACE,
};

static struct value all_in_class(const struct call *call)
{
    static bool (*const classes[])(int32_t) = {jinja_is_letter, jinja_is_decimal, jinja_is_digit,
                                               jinja_is_alphanumeric, jinja_is_space};
    struct text text = call->self.text;
    bool all = text.length > 0;
    for (size_t at = 0; all && at < text.length; jinja_spend(call->context, 1))
        all = classes[call->variant](jinja_next_code(text, &at));
    return boolean_value(all);
}

/* The part of `self` between the optional second and third arguments; false if they cross. */
static bool search_window(const struct call *call, struct text *window)
{
    struct text text = call->self.text;
    int64_t first = integer_argument(call, 1, 0);
    size_t start = jinja_character_offset(call->context, text, first);
    size_t end = jinja_character_offset(call->context, text, integer_argument(call, 2, INT64_MAX));
    *window = text_part(text, start, MAX(start, end));
    return start <= end && (first <= 0 || start < text.length ||
                            (size_t)first <= jinja_count_characters(call->context, text));
}

static struct value has_affix(const struct call *call)
{
    struct value affix = call->arguments[0];
    struct list choices = affix.kind == VALUE_TUPLE ? affix.list : (struct list){&affix, 1, NULL};
    struct text window;
    bool open = search_window(call, &window);
    for (size_t i = 0; i < choices.count; i++) {
        struct text choice = jinja_expect_string(call->context, choices.items[i]);
        jinja_spend_bytes(call->context, choice.length);
        if (open &&
            (call->variant == SIDE_LEFT ? text_starts_with(window, choice) : text_ends_with(window, choice)))
            return boolean_value(true);
    }
    return boolean_value(false);
}

static struct value remove_affix(const struct call *call)
{
    struct text text = call->self.text;
    struct text affix = string_argument(call, 0);
    jinja_spend_bytes(call->context, affix.length);
    if (call->variant == SIDE_LEFT && text_starts_with(text, affix))
        text = text_from(text, affix.length);
    else if (call->variant == SIDE_RIGHT && text_ends_with(text, affix))
        text.length -= affix.length;
    return like_self(call, text);
}

/* The first occurrence from the side that the variant names. */
static size_t find_from_side(const struct call *call, struct text text, struct text part)
{
    return call->variant == SIDE_LEFT ? jinja_find(call->context, text, part)
                                      : jinja_find_last(call->context, text, part);
}

static struct value find(const struct call *call)
{
    struct text part = string_argument(call, 0);
    struct text window;
    size_t at = search_window(call, &window) ? find_from_side(call, window, part) : NOT_FOUND;
    if (at == NOT_FOUND)
        return integer_value(-1);
    struct text before = text_part(call->self.text, 0, (size_t)(window.bytes - call->self.text.bytes) + at);
    return integer_value((int64_t)jinja_count_characters(call->context, before));
}

static struct value find_or_fail(const struct call *call)
{
    struct value position = find(call);
    if (position.integer < 0)
        jinja_fail(call->context, "index() did not find '%.*s'; use find() to get -1",
                   SHOW(call->arguments[0].text));
    return position;
}

static struct value count_parts(const struct call *call)
{
    struct text part = string_argument(call, 0);
    struct text window;
    if (!search_window(call, &window))
        return integer_value(0);
    if (part.length == 0)
        return integer_value((int64_t)jinja_count_characters(call->context, window) + 1);
    int64_t count = 0;
    for (size_t at; (at = jinja_find(call->context, window, part)) != NOT_FOUND; count++)
        window = text_from(window, at + part.length);
    return integer_value(count);
}

/* Like find_from_side, for one white space character, whose size goes in `*length`. */
static size_t find_space(const struct call *call, struct text text, size_t *length)
{
    bool forwards = call->variant == SIDE_LEFT;
    for (size_t at = forwards ? 0 : text.length; at != (forwards ? text.length : 0);) {
        size_t from = at;
        jinja_spend(call->context, 1);
        if (jinja_is_space(forwards ? jinja_next_code(text, &at) : jinja_previous_code(text, &at))) {
            *length = MAX(from, at) - MIN(from, at);
            return MIN(from, at);
        }
    }
    return NOT_FOUND;
}

static struct value split(const struct call *call)
{
    struct context *context = call->context;
    bool forwards = call->variant == SIDE_LEFT;
    bool on_space = !is_given(call->arguments[0]);
    struct text separator = on_space ? TEXT("") : separator_argument(call);
    int64_t limit = integer_argument(call, 1, -1);
    struct text rest = call->self.text;
    struct list parts = {0};
    for (;;) {
        if (on_space && (rest = jinja_strip(context, rest, NULL, (enum side)call->variant)).length == 0)
            break;
        size_t length = separator.length;
        size_t at = (int64_t)parts.count == limit ? NOT_FOUND
                    : on_space                    ? find_space(call, rest, &length)
                                                  : find_from_side(call, rest, separator);
        if (at == NOT_FOUND) {
            jinja_push(context, &parts, like_self(call, rest));
            break;
        }
        struct text before = text_part(rest, 0, at);
        struct text after = text_from(rest, at + length);
        jinja_push(context, &parts, like_self(call, forwards ? before : after));
        rest = forwards ? after : before;
    }
    return jinja_slice(context, list_value(VALUE_LIST, parts),
                       (struct value[]){NONE, NONE, integer_value(forwards ? 1 : -1)});
}

static struct value split_lines(const struct call *call)
{
    struct list lines = {0};
    for (struct text rest = call->self.text; rest.length;)
        jinja_push(call->context, &lines,
                   like_self(call, jinja_take_line(call->context, &rest, jinja_truth(call->arguments[0]))));
    return list_value(VALUE_LIST, lines);
}

static struct value partition(const struct call *call)
{
    struct text text = call->self.text;
    struct text separator = separator_argument(call);
    size_t start = find_from_side(call, text, separator);
    size_t end = start + separator.length;
    if (start == NOT_FOUND)
        start = end = call->variant == SIDE_LEFT ? text.length : 0;
    struct list parts = {0};
    jinja_push(call->context, &parts, like_self(call, text_part(text, 0, start)));
    jinja_push(call->context, &parts, like_self(call, text_part(text, start, end)));
    jinja_push(call->context, &parts, like_self(call, text_from(text, end)));
    return list_value(VALUE_TUPLE, parts);
}

static struct value replace(const struct call *call)
{
    return like_self(call,
                     jinja_replace(call->context, call->self.text, string_argument(call, 0),
                                   inserted_text(call, call->arguments[1]), integer_argument(call, 2, -1)));
}

static struct value join(const struct call *call)
{
    struct list parts = jinja_items(call->context, call->arguments[0]);
    struct text joined = TEXT("");
    for (size_t i = 0; i < parts.count; i++) {
        jinja_append(call->context, &joined, i ? call->self.text : TEXT(""));
        jinja_append(call->context, &joined, inserted_text(call, parts.items[i]));
    }
    return like_self(call, joined);
}

static struct value pad(const struct call *call)
{
    struct text fill = is_given(call->arguments[1]) ? string_argument(call, 1) : TEXT(" ");
    if (jinja_count_characters(call->context, fill) != 1)
        jinja_fail(call->context, "the fill is '%.*s'; it must be one character", SHOW(fill));
    int64_t width = jinja_expect_integer(call->context, call->arguments[0]);
    return like_self(call, jinja_pad(call->context, call->self.text, width, fill, (enum side)call->variant));
}

static struct value pad_with_zeros(const struct call *call)
{
    struct text text = call->self.text;
    size_t sign = text_starts_with(text, TEXT("-")) || text_starts_with(text, TEXT("+"));
    int64_t width = jinja_expect_integer(call->context, call->arguments[0]);
    struct text padded = text_part(text, 0, sign);
    jinja_append(
        call->context, &padded,
        jinja_pad(call->context, text_from(text, sign), MAX(width, 0) - (int64_t)sign, TEXT("0"), SIDE_LEFT));
    return like_self(call, padded);
}

static struct value format(const struct call *call)
{
    if (call->self.markup)
        jinja_fail(call->context, "a string that went through `safe` or `escape` cannot be a format");
    return string_value(
        jinja_format_braces(call->context, call->self.text, call->rest.positional, &call->rest.keywords));
}

static const struct builtin string_methods[] = {
    {"strip", strip, "chars?", SIDE_BOTH},
    {"lstrip", strip, "chars?", SIDE_LEFT},
    {"rstrip", strip, "chars?", SIDE_RIGHT},
    {"split", split, "sep? maxsplit?", SIDE_LEFT},
    {"rsplit", split, "sep? maxsplit?", SIDE_RIGHT},
    {"splitlines", split_lines, "keepends?", 0},
    {"startswith", has_affix, "prefix start? end?", SIDE_LEFT},
    {"endswith", has_affix, "suffix start? end?", SIDE_RIGHT},
    {"removeprefix", remove_affix, "prefix", SIDE_LEFT},
    {"removesuffix", remove_affix, "suffix", SIDE_RIGHT},
    {"partition", partition, "sep", SIDE_LEFT},
    {"rpartition", partition, "sep", SIDE_RIGHT},
    {"find", find, "sub start? end?", SIDE_LEFT},
    {"rfind", find, "sub start? end?", SIDE_RIGHT},
    {"index", find_or_fail, "sub start? end?", SIDE_LEFT},
    {"rindex", find_or_fail, "sub start? end?", SIDE_RIGHT},
    {"count", count_parts, "sub start? end?", 0},
    {"replace", replace, "old new count?", 0},
    {"join", join, "iterable", 0},
    {"format", format, "*", 0},
    {"lower", change_case, "", CASE_LOWER},
    {"upper", change_case, "", CASE_UPPER},
    {"capitalize", change_case, "", CASE_CAPITALIZE},
    {"title", change_case, "", CASE_TITLE},
    {"swapcase", change_case, "", CASE_SWAP},
    {"casefold", change_case, "", CASE_FOLD},
    {"islower", has_case, "", CASE_LOWER},
    {"isupper", has_case, "", CASE_UPPER},
    {"isalpha", all_in_class, "", CLASS_LETTER},
    {"isdecimal", all_in_class, "", CLASS_DECIMAL},
    {"isdigit", all_in_class, "", CLASS_DIGIT},
    {"isalnum", all_in_class, "", CLASS_ALPHANUMERIC},
    {"isspace", all_in_class, "", CLASS_SPACE},
    {"ljust", pad, "width fillchar?", SIDE_RIGHT},
    {"rjust", pad, "width fillchar?", SIDE_LEFT},
    {"center", pad, "width fillchar?", SIDE_BOTH},
    {"zfill", pad_with_zeros, "width", 0},
    {0},
};

static struct value get(const struct call *call)
{
    const struct value *found = jinja_dict_find(call->context, call->self.dict, call->arguments[0]);
    return found ? *found : is_given(call->arguments[1]) ? call->arguments[1] : NONE;
}

static struct value view(const struct call *call)
{
    enum value_kind kind = (enum value_kind)call->variant;
    return list_value(kind, jinja_dict_view(call->context, call->self.dict, kind));
}

/* Nothing can change a dict or a list, so it is its own copy. */
static struct value copy(const struct call *call)
{
    return call->self;
}

static const struct builtin dict_methods[] = {
    {"get", get, "key default?", 0},
    {"items", view, "", VALUE_DICT_ITEMS},
    {"keys", view, "", VALUE_DICT_KEYS},
    {"values", view, "", VALUE_DICT_VALUES},
    {"copy", copy, "", 0},
    {0},
};

static struct value index_of_item(const struct call *call)
{
    for (size_t i = 0; i < call->self.list.count; i++)
        if (jinja_equal(call->context, call->self.list.items[i], call->arguments[0]))
            return integer_value((int64_t)i);
    jinja_fail(call->context, "index() did not find the item; test with `in` first");
}

static struct value count_items(const struct call *call)
{
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list.count; i++)
        count += jinja_equal(call->context, call->self.list.items[i], call->arguments[0]);
    return integer_value(count);
}

static const struct builtin list_methods[] = {
    {"index", index_of_item, "value", 0},
    {"count", count_items, "value", 0},
    {"copy", copy, "", 0},
    {0},
};

const struct builtin *jinja_find_method(struct value self, struct text name)
{
    if (self.kind == VALUE_STRING)
        return jinja_find_builtin(string_methods, name);
    if (self.kind == VALUE_DICT)
        return jinja_find_builtin(dict_methods, name);
    return is_list_or_tuple(self) ? jinja_find_builtin(list_methods, name) : NULL;
}
