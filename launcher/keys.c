#include "launcher/keys.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* The first that is not empty counts. */
static const char *const variables[] = {"TRIREME_API_KEY", "VLLM_API_KEY"};

/* Returns a copy of `text`, and blanks the original. `text` is an argument or an environment variable's
 * value, and those are writable unless they are empty. */
static const char *move(const char *text)
{
    const char *copy = option_keep(memory_duplicate_string(text));
    memset((char *)text, '*', strlen(text));
    return copy;
}

static bool check(const char *key, const char *source, struct error *error)
{
    for (const unsigned char *byte = (const unsigned char *)key; *byte; byte++)
        if (*byte < ' ' || *byte > '~' || (*byte == ' ' && (byte == (const unsigned char *)key || !byte[1])))
            return FAIL(error,
                        "the key in %s cannot be sent in a header; it must be printable ASCII, with no line "
                        "break and no space at either end",
                        source);
    return *key || FAIL(error, "%s has an empty key among its keys; remove that one", source);
}

static bool take_admin_key(struct options *options, bool serves, struct error *error)
{
    static const char variable[] = "TRIREME_ADMIN_API_KEY";
    const char **key = &options->coordinator.http.admin_key;
    const char *source = *key ? "--admin-api-key" : variable;
    const char *value = getenv(variable);
    const char *inherited = value ? move(value) : NULL;
    unsetenv(variable);
    *key = *key ? move(*key) : inherited;
    if (!*key || !serves)
        return true;
    return **key ? check(*key, source, error) : FAIL(error, "%s is empty; give a key, or remove it", source);
}

bool keys_take(struct options *options, bool serves, struct error *error)
{
    struct name_list *keys = &options->coordinator.http.keys;
    const char **moved = option_keep(memory_new((size_t)keys->count + 1, sizeof *moved));
    const char *source = options->config ? "--api-key (or api-key in the --config file)" : "--api-key";
    const char *empty_source = NULL;
    if (keys->count == 1 && !*keys->items[0]) {
        empty_source = source;
        keys->count = 0;
    }
    for (int32_t i = 0; i < keys->count; i++)
        moved[i] = move(keys->items[i]);
    keys->items = moved;
    options->bench.key = moved[0];
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i]);
        const char *key = value ? move(value) : NULL;
        if (key && !*key && !empty_source)
            empty_source = variables[i];
        if (key && *key && keys->count == 0) {
            source = variables[i];
            moved[keys->count++] = options->bench.loopback_key = key;
        }
        unsetenv(variables[i]);
    }
    for (int32_t i = 0; i < keys->count; i++)
        if (!check(moved[i], source, error))
            return false;
    if (!take_admin_key(options, serves, error))
        return false;
    /* An empty key usually means a secret that failed to arrive, and would leave the server open. */
    return !serves || keys->count > 0 || !empty_source ||
           FAIL(error, "%s is empty; give a key, or remove it to serve without one", empty_source);
}
