/* Teams of back ends, whose members are processes that share some memory. */
#include "tests/unit/conformance/rig.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SENT_BYTES (16 * MIB)

struct board {
    pthread_barrier_t barrier;
    char sent[]; /* [members, SENT_BYTES] */
};

struct member {
    struct collectives base;
    struct board *board;
};

/* Offers `offered` bytes, and takes `bytes` of each member's, from `offset` on. */
static void exchange(struct collectives *self, const void *sent, size_t offered, size_t offset,
                     char *received, size_t bytes)
{
    struct board *board = ((struct member *)self)->board;
    CHECK(offered <= SENT_BYTES);
    memcpy(board->sent + (size_t)self->rank * SENT_BYTES, sent, offered);
    pthread_barrier_wait(&board->barrier);
    for (size_t member = 0; member < (size_t)self->count; member++)
        memcpy(received + member * bytes, board->sent + member * SENT_BYTES + offset, bytes);
    pthread_barrier_wait(&board->barrier);
}

static void all_gather(struct collectives *self, const void *mine, void *all, size_t bytes)
{
    exchange(self, mine, bytes, 0, all, bytes);
}

static void all_to_all(struct collectives *self, const void *sent, void *received, size_t bytes)
{
    exchange(self, sent, bytes * (size_t)self->count, bytes * (size_t)self->rank, received, bytes);
}

/* A member that fails would leave the others waiting, so they are ended with it. */
static bool all_succeed(pid_t *processes, int32_t count)
{
    bool ok = true;
    for (int32_t left = count; left > 0; left--) {
        int status = 0;
        pid_t ended = wait(&status);
        ok = ok && ended > 0 && status == 0;
        for (int32_t i = 0; i < count; i++) {
            processes[i] = processes[i] == ended ? 0 : processes[i];
            if (!ok && processes[i] > 0)
                kill(processes[i], SIGKILL);
        }
    }
    return ok;
}

void rig_in_team(struct team team, struct rig_shape shape,
                 void (*member)(struct rig_shape shape, const void *detail), const void *detail)
{
    size_t bytes = sizeof(struct board) + (size_t)team.size * SENT_BYTES;
    struct board *board = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(board != MAP_FAILED);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->barrier, &shared, (unsigned)team.size);
    pid_t processes[MAX_TEAM_SHARDS];
    fflush(NULL);
    for (team.place = 0; team.place < team.size; team.place++) {
        processes[team.place] = fork();
        CHECK(processes[team.place] >= 0);
        if (processes[team.place] > 0)
            continue;
        setenv("CMOCKA_TEST_ABORT", "1", 1); /* or a failure would go on to the next test here too */
        signal(SIGSEGV, SIG_DFL);
        struct member own = {{team.place, team.size, .all_gather = all_gather, .all_to_all = all_to_all},
                             board};
        shape.team = team;
        shape.members = &own.base;
        member(shape, detail);
        _exit(EXIT_SUCCESS);
    }
    bool ok = all_succeed(processes, team.size);
    munmap(board, bytes);
    assert_true(ok);
}

struct team rig_team(const struct rig *rig)
{
    return rig->is_reference ? (struct team){0} : rig->shape.team;
}

struct range rig_heads(const struct rig *rig, int32_t alone)
{
    const struct team *team = &rig->shape.team;
    return team_divides(team) ? team_heads_of(team, team->place) : (struct range){0, alone};
}
