#include "coordinator/text/tools/awaited.h"

#include <stdlib.h>

static void add(struct awaited_list *list, const char *first, const char *second, enum meaning meaning)
{
    struct buffer pattern = {0};
    buffer_printf(&pattern, "%s%s", first, second);
    const char *start = skip_white_space(pattern.data);
    if (*start)
        ARRAY_PUSH(list, (struct awaited){.pattern = memory_duplicate_string(start), .meaning = meaning});
    buffer_free(&pattern);
}

/* Adds `before`, followed by the key of an argument. */
static void add_keys(struct awaited_list *list, const char *before, const struct call_format *format)
{
    if (*format->string_key)
        add(list, before, format->string_key, MEANS_STRING);
    add(list, before, format->key, MEANS_VALUE);
}

/* Adds `before`, `head`, and each way for arguments to start. */
static void add_call(struct awaited_list *list, const char *before, const char *head,
                     const struct call_format *format)
{
    struct buffer start = {0};
    bool is_object = format->style == ARGUMENTS_IN_OBJECT;
    buffer_printf(&start, "%s%.*s", before, (int)strcspn(head, is_object ? "{" : ""), head);
    if (is_object || format->style == ARGUMENTS_JSON) {
        add(list, start.data, "{", is_object ? MEANS_OBJECT : MEANS_JSON);
    } else {
        add_keys(list, start.data, format);
        add(list, start.data, format->tail, MEANS_END_OF_CALL);
    }
    buffer_free(&start);
}

static void add_first_calls(struct awaited_list *list, const struct call_format *format)
{
    size_t first = list->count;
    add_call(list, format->opener, format->head, format);
    for (size_t i = 0; i < COUNT_OF(format->other_heads) && *format->other_heads[i]; i++)
        add_call(list, "", format->other_heads[i], format);
    for (size_t i = first; i < list->count; i++)
        list->items[i].only_at_start = !pattern_starts_with_tag(list->items[i].pattern);
    if (!*format->lead)
        return;
    struct buffer led = {0};
    buffer_printf(&led, "%s%s", format->lead, format->opener);
    size_t first_led = list->count;
    add_call(list, led.data, format->head, format);
    for (size_t i = first_led; i < list->count; i++)
        list->items[i].only_at_start = list->items[first].only_at_start;
    buffer_free(&led);
}

static void add_ends_of_value(struct awaited_list *list, const struct call_format *format)
{
    struct buffer before = {0};
    buffer_printf(&before, "%s%s", format->value_end, format->comma);
    add(list, format->value_end, format->tail, MEANS_END_OF_CALL);
    if (*skip_white_space(format->comma))
        add(list, before.data, format->tail, MEANS_END_OF_CALL);
    add_keys(list, before.data, format);
    buffer_free(&before);
}

static void add_calls(struct awaited_list *lists, const struct call_format *format)
{
    add_first_calls(&lists[IN_TEXT], format);
    if (format->style == ARGUMENTS_TAGGED || format->style == ARGUMENTS_LITERALS)
        add_ends_of_value(&lists[format->style == ARGUMENTS_TAGGED ? IN_TAGGED_VALUE : AFTER_LITERAL],
                          format);
    else
        add(&lists[AFTER_JSON], format->tail + (format->style == ARGUMENTS_IN_OBJECT), "", MEANS_END_OF_CALL);

    add_call(&lists[AFTER_CALL], format->separator, format->head, format);
    for (size_t i = 0; !*format->opener && i < COUNT_OF(format->other_heads) && *format->other_heads[i]; i++)
        add_call(&lists[AFTER_CALL], format->separator, format->other_heads[i], format);
    add(&lists[AFTER_CALL], format->closer, "", MEANS_END_OF_RUN);
    add(&lists[AFTER_CALL], format->closer, format->trail, MEANS_END_OF_RUN);
    /* Models sometimes put several objects in the place of one. */
    if (format->style == ARGUMENTS_IN_OBJECT) {
        add(&lists[AFTER_JSON], "{", "", MEANS_OBJECT);
        add(&lists[AFTER_CALL], "{", "", MEANS_OBJECT);
    }
}

void awaited_build(struct awaited_list lists[STAGE_COUNT], const struct reply_syntax *syntax)
{
    const struct text_marks *text = syntax->text;
    if (syntax->calls)
        add_calls(lists, syntax->calls);
    if (!text)
        return;
    /* Where the answer is a message of its own, more reasoning may come between messages. */
    if (*text->opener && syntax->reasoning.marks)
        add(&lists[IN_TEXT], syntax->reasoning.marks->opener, "", MEANS_REASONING);
    const char *const marks[] = {text->opener, text->closer, text->before_calls, text->other_opener};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        add(&lists[IN_TEXT], marks[i], "", MEANS_NOTHING);
}

void awaited_free(struct awaited_list lists[STAGE_COUNT])
{
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        for (size_t i = 0; i < lists[stage].count; i++)
            free(lists[stage].items[i].pattern);
        free(lists[stage].items);
    }
}
