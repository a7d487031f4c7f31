/* The arguments of the admin routes, which vLLM takes from the query, and their short replies. */
#include <event2/keyvalq_struct.h>
#include <stdarg.h>
#include <stdio.h>

#include "coordinator/api/admin.h"

static bool find_word(const char *name, const char *value, const char *const *words, unsigned *found,
                      struct error *error)
{
    struct buffer known = {0};
    int index = 0;
    for (; words[index] && strcasecmp(words[index], value) != 0; index++)
        buffer_printf(&known, "%s%s", index ? ", " : "", words[index]);
    if (words[index])
        *found |= 1U << index;
    else
        error_format(error, "%s is \"%.40s\"; it must be one of %s", name, value, known.data);
    buffer_free(&known);
    return words[index];
}

bool admin_read_words(struct http_exchange *exchange, const char *name, const char *const *words,
                      unsigned *chosen)
{
    struct evkeyvalq pairs;
    if (evhttp_parse_query_str(http_query(exchange) ? http_query(exchange) : "", &pairs) != 0) {
        api_reply_error(exchange, HTTP_BADREQUEST, "the query string must be NAME=VALUE pairs");
        return false;
    }
    struct error error;
    unsigned found = 0;
    bool ok = true;
    for (const struct evkeyval *pair = pairs.tqh_first; ok && pair; pair = pair->next.tqe_next)
        ok = strcmp(pair->key, name) != 0 || find_word(name, pair->value, words, &found, &error);
    evhttp_clear_headers(&pairs);
    if (!ok)
        api_reply_error(exchange, HTTP_BADREQUEST, error.message);
    *chosen = found ? found : *chosen;
    return ok;
}

bool admin_read_word(struct http_exchange *exchange, const char *name, const char *const *words, int *index)
{
    unsigned chosen = 1U << *index;
    if (!admin_read_words(exchange, name, words, &chosen))
        return false;
    *index = __builtin_ctz(chosen);
    if (chosen == 1U << *index)
        return true;
    struct error error;
    error_format(&error, "%s is given twice, with different values", name);
    api_reply_error(exchange, HTTP_BADREQUEST, error.message);
    return false;
}

bool admin_read_switch(struct http_exchange *exchange, const char *name, bool *value)
{
    static const char *const words[] = {"false", "true", "0", "1", "no", "yes", "off", "on", NULL};
    int index = *value;
    bool ok = admin_read_word(exchange, name, words, &index);
    *value = index % 2;
    return ok;
}

void admin_reply(struct http_exchange *exchange, const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    struct buffer body = {0};
    buffer_append_string(&body, text);
    api_reply(exchange, &body);
}
