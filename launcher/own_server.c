#include "launcher/own_server.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "launcher/serve.h"

struct option_table own_server_option_table(const struct option *own, size_t count)
{
    static ARRAY(struct option) rows;
    struct option_table server = options_for(COMMAND_SERVE);
    rows.count = 0;
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(&rows, own[i]);
    for (size_t i = 0; i < server.count; i++)
        if (!option_rows_have(own, count, server.options[i].name))
            ARRAY_PUSH(&rows, server.options[i]);
    return (struct option_table){rows.items, rows.count, COMMAND_SERVE};
}

bool own_server_choose_port(const char *host, int32_t *port, struct error *error)
{
    char service[16];
    snprintf(service, sizeof service, "%d", *port);
    struct addrinfo *found;
    int code = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0)
        return FAIL(error, "cannot find --host %s: %s", host, gai_strerror(code));
    int probe = socket(found->ai_family, SOCK_STREAM, 0);
    struct sockaddr_in6 address = {0}; /* IPv4 has its port in the same place */
    socklen_t length = sizeof address;
    bool ok =
        (probe >= 0 && setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
         bind(probe, found->ai_addr, found->ai_addrlen) == 0 &&
         getsockname(probe, (struct sockaddr *)&address, &length) == 0) ||
        FAIL(error, "cannot start a server on %s port %d: %s; without --host and --port it takes a free one",
             host, *port, strerror(errno));
    *port = ntohs(address.sin6_port);
    if (probe >= 0)
        close(probe);
    freeaddrinfo(found);
    return ok;
}

bool own_server_start(const struct options *options, struct own_server *server, struct error *error)
{
    if (options->coordinator.http.certificate_file)
        return FAIL(
            error, "--ssl-certfile is for `trireme serve`; this command talks to its own server without TLS");
    int alive[2];
    pid_t parent = getpid();
    server->pid = pipe2(alive, O_CLOEXEC) == 0 ? fork() : -1;
    if (server->pid < 0)
        return FAIL(error, "cannot start the server: %s", strerror(errno));
    if (server->pid == 0) {
        /* In its own process group, the server does not get the terminal's Ctrl-C, and so outlasts the
         * requests in flight. */
        setpgid(0, 0);
        signal(SIGTTOU, SIG_IGN);
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(STDERR_FILENO, STDOUT_FILENO);
        struct options quiet = *options;
        struct telemetry_options *log = &quiet.coordinator.telemetry;
        log->no_request_lines |= !log->logs_prompts;
        log->no_summaries = true;
        _exit(getppid() == parent ? serve(&quiet) : EXIT_FAILURE);
    }
    close(alive[1]);
    server->exit_descriptor = alive[0];
    return true;
}

void own_server_stop(const struct own_server *server)
{
    kill(server->pid, SIGTERM);
    waitpid(server->pid, NULL, 0);
    close(server->exit_descriptor);
}
