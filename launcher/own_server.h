/* A server that a subcommand starts for its own use, in a child process that ends with it. */
#pragma once

#include <sys/types.h>

#include "launcher/options.h"

struct own_server {
    pid_t pid;
    int exit_descriptor; /* readable once it has ended */
};

/* The subcommand's own flags, then those of `serve` that have other names. It lasts until the next call. */
struct option_table own_server_option_table(const struct option *own, size_t count);

/* Picks a free port if `*port` is 0. A port that is in use is refused here, since the program that owns it
 * would otherwise get the requests. */
bool own_server_choose_port(const char *host, int32_t *port, struct error *error);
bool own_server_start(const struct options *options, struct own_server *server, struct error *error);
void own_server_stop(const struct own_server *server);
