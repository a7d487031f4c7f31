/* The input is the words that mpirun gives its agent, one on each line. It is also tried as the frame that a
 * node gets. Whatever is accepted has only plain words for settings. */
#include "launcher/nodes/daemon.h"

#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

static void check_settings(const struct link_daemon *daemon)
{
    for (size_t i = 0; i < LINK_DAEMON_SETTINGS; i++)
        CHECK(daemon->settings[i][0] != '-' && !strpbrk(daemon->settings[i], " \t\n\"'`$|&<>\\"));
}

void fuzz_one(const char *data, size_t size)
{
    struct buffer text = {0};
    buffer_append(&text, data, size);
    ARRAY(char *) words = {0};
    for (char *rest = text.data; rest;)
        ARRAY_PUSH(&words, strsep(&rest, "\n"));
    struct link_daemon daemon;
    struct error error;
    if (daemon_read_command((int)words.count, words.items, &daemon, &error))
        check_settings(&daemon);
    memcpy(&daemon, buffer_text(&text), MIN(size, sizeof daemon));
    if (daemon_is_valid(&daemon))
        check_settings(&daemon);
    free(words.items);
    buffer_free(&text);
}
