/* Collectives through memory that all shards map. In each round a rank fills its own mailbox, announces the
 * round's number, waits until all have, and reads theirs. Mailboxes have two sides that alternate: a rank
 * cannot be two rounds ahead of another, so nobody is still reading the side that it writes. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/shm.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/wait.h"
#include "comm/host/transport.h"

/* With more ranks and more floats than these, each rank sums a share, and a second round passes the shares
 * on. */
#define FEW_RANKS 3
#define FEW_FLOATS 4096

struct mailbox {
    struct wait_word round;
    uint64_t mark; /* only in the first mailbox: see `struct segment` */
    _Alignas(64) char sides[2][PIECE_BYTES];
};

struct shared {
    struct transport transport;
    struct mailbox *mailboxes; /* [ranks] */
    uint32_t round;
};

static char *side_to_fill(const struct shared *shared)
{
    return shared->mailboxes[shared->transport.rank].sides[shared->round % 2];
}

/* Posts what is in `side_to_fill`, and returns rank 0's side for this round once every rank has posted. */
static const char *post(struct shared *shared)
{
    uint32_t previous = shared->round++;
    struct mailbox *mine = &shared->mailboxes[shared->transport.rank];
    atomic_store(&mine->round.value, shared->round);
    wait_wake(&mine->round);
    for (int32_t rank = 0; rank < shared->transport.count; rank++)
        wait_for_change(&shared->mailboxes[rank].round, previous);
    return (const char *)shared->mailboxes + offsetof(struct mailbox, sides) + previous % 2 * PIECE_BYTES;
}

static const char *exchange(struct shared *shared, const void *data, size_t bytes)
{
    memcpy(side_to_fill(shared), data, bytes);
    return post(shared);
}

static void all_reduce(struct transport *self, char *values, size_t count, size_t size)
{
    const char *posted = exchange((struct shared *)self, values, count * size);
    if (self->count <= FEW_RANKS || count <= FEW_FLOATS) {
        transport_sum(values, posted, sizeof(struct mailbox), self->count, count, size);
        return;
    }
    struct range mine = range_split((int32_t)count, self->count, self->rank);
    transport_sum(values + mine.first * size, posted + mine.first * size, sizeof(struct mailbox), self->count,
                  (size_t)mine.count, size);
    posted = exchange((struct shared *)self, values + mine.first * size, mine.count * size);
    for (int32_t rank = 0; rank < self->count; rank++) {
        struct range share = range_split((int32_t)count, self->count, rank);
        memcpy(values + share.first * size, posted + rank * sizeof(struct mailbox), share.count * size);
    }
}

static void all_gather(struct transport *self, const void *mine, size_t bytes, char *all, size_t stride)
{
    const char *posted = exchange((struct shared *)self, mine, bytes);
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(all + rank * stride, posted + rank * sizeof(struct mailbox), bytes);
}

static void all_to_all(struct transport *self, const char *sent, size_t bytes, char *received, size_t stride)
{
    struct shared *shared = (struct shared *)self;
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(side_to_fill(shared) + rank * bytes, sent + rank * stride, bytes);
    const char *posted = post(shared) + self->rank * bytes;
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(received + rank * stride, posted + rank * sizeof(struct mailbox), bytes);
}

static void broadcast(struct transport *self, void *data, size_t bytes)
{
    const char *posted = exchange((struct shared *)self, data, self->rank == 0 ? bytes : 0);
    if (self->rank != 0)
        memcpy(data, posted, bytes);
}

static void destroy(struct transport *self)
{
    struct shared *shared = (struct shared *)self;
    if (shared->mailboxes)
        shmdt(shared->mailboxes);
    free(shared);
}

/* The memory is a System V segment, because Linux lets other processes attach one after it is marked for
 * removal. The segment is then freed when the last rank ends, however it ends. */
struct segment {
    int id;
    uint64_t mark; /* a random check value, since in another container `id` may name another segment */
};

static struct mailbox *attach(int id)
{
    void *start = shmat(id, NULL, 0);
    return (intptr_t)start == -1 ? NULL : start;
}

static struct mailbox *create_mailboxes(struct segment *segment, size_t bytes)
{
    CHECK(getrandom(&segment->mark, sizeof segment->mark, 0) == sizeof segment->mark);
    segment->id = shmget(IPC_PRIVATE, bytes, 0600);
    struct mailbox *mailboxes = attach(segment->id);
    shmctl(segment->id, IPC_RMID, NULL);
    if (mailboxes)
        mailboxes->mark = segment->mark;
    return mailboxes;
}

static struct mailbox *find_mailboxes(const struct segment *segment, size_t bytes)
{
    struct shmid_ds status;
    struct mailbox *mailboxes =
        shmctl(segment->id, IPC_STAT, &status) == 0 && status.shm_segsz == bytes ? attach(segment->id) : NULL;
    if (!mailboxes || mailboxes->mark == segment->mark)
        return mailboxes;
    shmdt(mailboxes);
    return NULL;
}

struct transport *transport_in_shared_memory(struct transport *setup)
{
    struct shared *shared = memory_new(1, sizeof *shared);
    shared->transport =
        (struct transport){all_reduce, all_gather, all_to_all, broadcast, destroy, setup->rank, setup->count};
    size_t bytes = setup->count * sizeof(struct mailbox);

    struct segment segment = {0};
    if (setup->rank == 0)
        shared->mailboxes = create_mailboxes(&segment, bytes);
    setup->broadcast(setup, &segment, sizeof segment);
    if (setup->rank != 0)
        shared->mailboxes = find_mailboxes(&segment, bytes);

    float failures = shared->mailboxes ? 0 : 1;
    setup->all_reduce(setup, (char *)&failures, 1, sizeof failures);
    if (failures == 0)
        return &shared->transport;
    destroy(&shared->transport);
    return NULL;
}
