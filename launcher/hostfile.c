#include "launcher/hostfile.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

#define BLANKS " \t"
#define MOST_SLOTS 4096

/* Takes "N" or "=N", with any blanks, off the front of `*rest`. */
static bool take_count(char **rest, const char *name, int32_t *count, struct error *error)
{
    char *start = *rest + strspn(*rest, BLANKS "=");
    long value = strtol(start, rest, 10);
    *count = (int32_t)value;
    return (isdigit((unsigned char)*start) && value >= 1 && value <= MOST_SLOTS && strchr(BLANKS, **rest)) ||
           FAIL(error, "%s must be a number from 1 to %d", name, MOST_SLOTS);
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return length == strlen(word) && strncmp(text, word, length) == 0;
}

/* The name reaches ssh's command line, so it must not look like a flag or mean anything to a shell. */
static bool parse_line(char *line, struct host *host, struct error *error)
{
    size_t length = 0;
    while (isalnum((unsigned char)line[length]) || (line[length] && strchr("._-@", line[length])))
        length++;
    if (!isalnum((unsigned char)line[0]) || length >= sizeof host->name || !strchr(BLANKS ":", line[length]))
        return FAIL(error, "\"%.80s\" does not start with a host's name or IPv4 address", line);
    memcpy(host->name, line, length);
    char *rest = line + length;
    if (*rest == ':' && (rest++, !take_count(&rest, "what follows the colon", &host->slots, error)))
        return false;

    int32_t most = 0;
    while (*(rest += strspn(rest, BLANKS))) {
        const char *key = rest;
        length = strcspn(key, BLANKS "=");
        rest += length;
        bool is_slots = is_word(key, length, "slots");
        if (!is_slots && !is_word(key, length, "max_slots") && !is_word(key, length, "max-slots"))
            return FAIL(error, "\"%.*s\" is not known; a line is HOST, or HOST slots=N",
                        (int)MAX(length, (size_t)1), key);
        if (!take_count(&rest, is_slots ? "slots" : "max_slots", is_slots ? &host->slots : &most, error))
            return false;
    }
    host->slots = host->slots ? host->slots : most;
    return true;
}

/* A host that is named again gets one more slot, or as many as that line says. */
static void add_host(struct hostfile *file, struct host host)
{
    for (struct host *known = file->hosts.items; known && known < file->hosts.items + file->hosts.count;
         known++) {
        if (strcmp(known->name, host.name) == 0) {
            known->slots = MIN(MAX(known->slots, 1) + MAX(host.slots, 1), MOST_SLOTS);
            return;
        }
    }
    ARRAY_PUSH(&file->hosts, host);
}

bool hostfile_read(struct hostfile *file, const char *path, struct error *error)
{
    struct buffer text = {0};
    bool ok = file_read_text(path, &text, error) &&
              (strlen(buffer_text(&text)) == text.length || FAIL(error, "%s is not UTF-8 text", path));
    int number = 1;
    for (char *line = text.data; ok && line && *line; number++) {
        char *end = line + strcspn(line, "\r\n");
        char *next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
        line[strcspn(line, "#\r\n")] = '\0';
        line += strspn(line, BLANKS);
        struct host host = {0};
        if (*line && (ok = parse_line(line, &host, error)))
            add_host(file, host);
        if (!ok)
            error_prefix(error, "%s, line %d", path, number);
        line = next;
    }
    buffer_free(&text);
    return ok && (file->hosts.count > 0 || FAIL(error, "the hostfile %s names no host", path));
}

int32_t hostfile_slots(const struct hostfile *file)
{
    int64_t slots = 0;
    for (size_t i = 0; i < file->hosts.count; i++)
        slots += MAX(file->hosts.items[i].slots, 1);
    return (int32_t)MIN(slots, INT32_MAX);
}

bool hostfile_has_other_hosts(const struct hostfile *file)
{
    char own[sizeof file->hosts.items->name] = "";
    gethostname(own, sizeof own - 1);
    for (size_t i = 0; i < file->hosts.count; i++) {
        const char *name = file->hosts.items[i].name;
        if (strcmp(name, own) != 0 && strcmp(name, "localhost") != 0 && strcmp(name, "127.0.0.1") != 0)
            return true;
    }
    return false;
}

bool hostfile_place(struct hostfile *file, int32_t shards, struct error *error)
{
    int32_t left = shards;
    int32_t open_hosts = 0;
    for (size_t i = 0; i < file->hosts.count; i++) {
        struct host *host = &file->hosts.items[i];
        host->shards = MIN(host->slots, left);
        left -= host->shards;
        open_hosts += host->slots == 0;
    }
    int32_t served = 0;
    for (size_t i = 0; i < file->hosts.count; i++)
        if (file->hosts.items[i].slots == 0)
            file->hosts.items[i].shards = range_split(left, open_hosts, served++).count;
    return left == 0 || open_hosts > 0 || file->hosts.count == 0 ||
           FAIL(error,
                "the layout has %d shards and the hostfile %d slots; add slots, or lower -tp, -pp or -dp",
                shards, shards - left);
}

void hostfile_list(const struct hostfile *file, struct range shards, const char *separator,
                   struct buffer *out)
{
    int32_t shard = 0;
    for (size_t i = 0; i < file->hosts.count; i++)
        for (int32_t end = shard + file->hosts.items[i].shards; shard < end; shard++)
            if (shard >= shards.first && shard < shards.first + shards.count)
                buffer_printf(out, "%s%s", shard > shards.first ? separator : "", file->hosts.items[i].name);
}
