#include "hub/environment.h"

#include <limits.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"

enum {
    DEFAULT_TIMEOUT_SECONDS = 10,
    LONGEST_TIMEOUT_SECONDS = 3600,
    DEFAULT_CONNECTIONS = 8,
    DEFAULT_RETRY_SECONDS = 300,
};

const char *hub_environment_get(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *name, const char *older_name)
{
    const char *value = hub_environment_get(name);
    return value ? value : hub_environment_get(older_name);
}

static bool is_true(const char *value)
{
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t index = 0; value && index < COUNT_OF(spellings); index++)
        if (strcasecmp(value, spellings[index]) == 0)
            return true;
    return false;
}

/* Replaces a leading "~" by the user's home folder. */
static char *expand_home(const char *path)
{
    if (path[0] != '~' || (path[1] != '/' && path[1] != '\0'))
        return memory_duplicate_string(path);
    const char *home = hub_environment_get("HOME");
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        home = user ? user->pw_dir : ".";
    }
    struct buffer expanded = {0};
    buffer_printf(&expanded, "%s%s", home, path + 1);
    return buffer_release(&expanded);
}

/* `chosen` if it is set, else `name` in the Hugging Face home folder. */
static char *path_or_default(const char *chosen, const char *name)
{
    const char *home = hub_environment_get("HF_HOME");
    const char *caches = hub_environment_get("XDG_CACHE_HOME");
    struct buffer path = {0};
    if (chosen)
        buffer_append_string(&path, chosen);
    else if (home)
        buffer_printf(&path, "%s/%s", home, name);
    else
        buffer_printf(&path, "%s/huggingface/%s", caches ? caches : "~/.cache", name);
    char *expanded = expand_home(path.data);
    buffer_free(&path);
    return expanded;
}

char *hub_environment_cache(void)
{
    return path_or_default(either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub");
}

char *hub_environment_endpoint(void)
{
    const char *chosen = hub_environment_get("HF_ENDPOINT");
    char *endpoint = memory_duplicate_string(chosen ? chosen : "https://huggingface.co");
    for (size_t length = strlen(endpoint); length > 0 && endpoint[length - 1] == '/'; length--)
        endpoint[length - 1] = '\0';
    return endpoint;
}

char *hub_environment_token(void)
{
    if (is_true(hub_environment_get("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return NULL;
    struct buffer text = {0};
    const char *chosen = either("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (chosen) {
        buffer_append_string(&text, chosen);
    } else {
        struct error never_logged_in;
        char *path = path_or_default(hub_environment_get("HF_TOKEN_PATH"), "token");
        file_read_text(path, &text, &never_logged_in);
        free(path);
    }

    static const char spaces[] = " \t\r\n";
    buffer_consume(&text, strspn(buffer_text(&text), spaces));
    buffer_truncate(&text, strcspn(buffer_text(&text), spaces));
    if (text.length > 0)
        return buffer_release(&text);
    buffer_free(&text);
    return NULL;
}

bool hub_environment_offline(void)
{
    return is_true(either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

static long positive_or(const char *chosen, long fallback, long highest)
{
    long value = chosen ? strtol(chosen, NULL, 10) : 0;
    return value > 0 ? MIN(value, highest) : fallback;
}

long hub_environment_timeout(void)
{
    return positive_or(either("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"), DEFAULT_TIMEOUT_SECONDS,
                       LONGEST_TIMEOUT_SECONDS);
}

size_t hub_environment_connections(void)
{
    return (size_t)positive_or(getenv("TRIREME_DOWNLOAD_CONNECTIONS"), DEFAULT_CONNECTIONS,
                               HUB_MOST_CONNECTIONS);
}

long hub_environment_retry_seconds(void)
{
    return positive_or(getenv("TRIREME_DOWNLOAD_RETRY_SECONDS"), DEFAULT_RETRY_SECONDS, LONG_MAX);
}
