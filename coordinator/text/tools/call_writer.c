#include "coordinator/text/tools/call_writer.h"

#include "coordinator/text/tools/argument_types.h"

/* Python's literals, or with a quote mark Gemma's. */
static void write_literal(const struct call_format *format, const cJSON *value, struct buffer *out)
{
    const char *quote = format->quote;
    if (cJSON_IsString(value) && *quote) {
        buffer_printf(out, "%s%s%s", quote, value->valuestring, quote);
    } else if ((cJSON_IsBool(value) || cJSON_IsNull(value)) && !*quote) {
        buffer_append_string(out, cJSON_IsNull(value) ? "None" : cJSON_IsTrue(value) ? "True" : "False");
    } else if (!value->child) {
        json_write_value(out, value);
    } else {
        buffer_append_byte(out, cJSON_IsArray(value) ? '[' : '{');
        for (const cJSON *item = value->child; item; item = item->next) {
            if (cJSON_IsObject(value) && *quote) {
                buffer_printf(out, "%s:", item->string);
            } else if (cJSON_IsObject(value)) {
                json_write_value(out, &(cJSON){.type = cJSON_String, .valuestring = item->string});
                buffer_append_string(out, ": ");
            }
            write_literal(format, item, out);
            buffer_append_string(out, item->next ? format->comma : "");
        }
        buffer_append_byte(out, cJSON_IsArray(value) ? ']' : '}');
    }
}

static void write_members(const struct call_format *format, const cJSON *arguments, struct buffer *out)
{
    for (const cJSON *value = arguments->child; value; value = value->next) {
        struct hole_values holes = {"", value->string, "", type_name(type_of_value(value)), 0};
        pattern_write(cJSON_IsString(value) && *format->string_key ? format->string_key : format->key, &holes,
                      out);
        if (format->style == ARGUMENTS_LITERALS)
            write_literal(format, value, out);
        else if (cJSON_IsString(value))
            buffer_append_string(out, value->valuestring);
        else
            json_write_value(out, value);
        pattern_write(format->value_end, &holes, out);
        pattern_write(value->next ? format->comma : "", &holes, out);
    }
}

static void write_arguments(const struct call_format *format, const cJSON *arguments, struct buffer *out)
{
    if (format->style == ARGUMENTS_TAGGED || format->style == ARGUMENTS_LITERALS) {
        if (arguments && cJSON_IsObject(arguments))
            write_members(format, arguments, out);
    } else if (!arguments || cJSON_IsString(arguments)) {
        buffer_append_string(out, arguments ? arguments->valuestring : "{}");
    } else {
        json_write_value(out, arguments);
    }
}

void call_writer_write(const struct call_format *format, const cJSON *calls, struct buffer *out)
{
    struct hole_values holes = {"", "", "", "", 0};
    for (const cJSON *call = calls->child; call; call = call->next, holes.index++) {
        const cJSON *function = json_get(call, "function") ? json_get(call, "function") : call;
        holes.name = json_get_string(function, "name");
        holes.id = json_get_string(call, "id") ? json_get_string(call, "id") : "call";
        pattern_write(call == calls->child ? format->opener : format->separator, &holes, out);
        pattern_write(format->head, &holes, out);
        write_arguments(format, json_get(function, "arguments"), out);
        pattern_write(format->tail, &holes, out);
    }
    pattern_write(format->closer, &holes, out);
}
