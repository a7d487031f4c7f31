#include "coordinator/api/answer_form.h"

#include "coordinator/api/fields.h"

void answer_form_free(struct answer_form *form)
{
    cJSON_Delete(form->parsed);
}

bool answer_form_set(struct answer_form *form, const char *field, enum grammar_answer kind,
                     const cJSON *source, struct error *error)
{
    if (form->field)
        return FAIL(error, "%s and %s both give the answer's form; send only one", form->field, field);
    *form = (struct answer_form){form->model, field, kind, source, NULL};
    if (kind != ANSWER_JSON_OBJECT && !source)
        return FAIL(error, "%s lacks its %s", field, kind == ANSWER_JSON_SCHEMA ? "schema" : "value");
    if (kind != ANSWER_JSON_SCHEMA || !cJSON_IsString(source))
        return true;
    form->source = form->parsed =
        api_parse(form->model, source->valuestring, strlen(source->valuestring), error);
    if (!form->parsed)
        error_prefix(error, "%s", field);
    return form->parsed;
}

bool answer_form_read_typed(struct answer_form *form, const char *field, const cJSON *typed,
                            struct error *error)
{
    const cJSON *type = json_get(typed, "type");
    const cJSON *value = json_get(typed, "value");
    if (!typed || field_is_word(type, "text") || (cJSON_IsObject(typed) && !typed->child))
        return true;
    if (field_is_word(type, "json_object") || field_is_word(type, "json")) {
        value = value ? value : json_get(typed, "schema");
        return answer_form_set(form, field, value ? ANSWER_JSON_SCHEMA : ANSWER_JSON_OBJECT, value, error);
    }
    if (field_is_word(type, "json_schema"))
        return answer_form_set(form, field, ANSWER_JSON_SCHEMA,
                               json_get(value ? value : json_get(typed, "json_schema"), "schema"), error);
    if (field_is_word(type, "regex"))
        return answer_form_set(form, field, ANSWER_REGEX, value, error);
    return FAIL(error, "%s must be an object whose type is text, json_object, json_schema or regex", field);
}

static bool asks_nothing(const cJSON *value)
{
    return !value || cJSON_IsFalse(value) || field_is_word(value, "") ||
           (cJSON_IsArray(value) && !value->child);
}

bool answer_form_read_extensions(struct answer_form *form, const cJSON *body, struct error *error)
{
    static const struct {
        const char *field;
        enum grammar_answer kind; /* ANSWER_NONE is not supported */
    } fields[] = {
        {"structured_outputs.json", ANSWER_JSON_SCHEMA},
        {"structured_outputs.json_object", ANSWER_JSON_OBJECT},
        {"structured_outputs.regex", ANSWER_REGEX},
        {"structured_outputs.choice", ANSWER_CHOICE},
        {"structured_outputs.grammar", ANSWER_GRAMMAR},
        {"structured_outputs.structural_tag", ANSWER_NONE},
        {"structured_outputs.whitespace_pattern", ANSWER_NONE},
        {"structured_outputs.disable_any_whitespace", ANSWER_NONE},
        {"structured_outputs.disable_additional_properties", ANSWER_NONE},
        {"structured_outputs_regex", ANSWER_REGEX},
        {"guided_json", ANSWER_JSON_SCHEMA},
        {"guided_regex", ANSWER_REGEX},
        {"guided_choice", ANSWER_CHOICE},
        {"guided_grammar", ANSWER_GRAMMAR},
        {"guided_whitespace_pattern", ANSWER_NONE},
        {"structural_tag", ANSWER_NONE},
    };
    const cJSON *structured = json_get(body, "structured_outputs");
    if (structured && !cJSON_IsObject(structured))
        return FAIL(error,
                    "structured_outputs must be an object with json, json_object, regex, choice or grammar");
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const char *dot = strchr(fields[i].field, '.');
        const cJSON *value = dot ? json_get(structured, dot + 1) : json_get(body, fields[i].field);
        if (asks_nothing(value))
            continue;
        if (fields[i].kind == ANSWER_NONE)
            return FAIL(error,
                        "%s is not supported; use a JSON schema, a regex, a choice or a grammar without it",
                        fields[i].field);
        if (!answer_form_set(form, fields[i].field, fields[i].kind, value, error))
            return false;
    }
    return true;
}
