/* Collectives over MPI. MPI_Allreduce picks its order of additions by message size, so sums are made here. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/memory.h"
#include "comm/host/transport.h"

/* Up to this many floats, one exchange of whole arrays is faster than two exchanges of each rank's share. */
#define SMALL_SUM 2048
#define SECONDS_BEFORE_NAPS 0.002
#define LONGEST_NAP_SECONDS 0.008

struct over_mpi {
    struct transport transport;
    MPI_Comm shards;
    char *received; /* a piece from every rank */
    int *counts;    /* [ranks] each */
    int *starts;
    int *own_counts;
    int *own_starts;
};

void transport_wait(MPI_Request *request, double longest_nap)
{
    double start = clock_seconds();
    for (int done = 0; MPI_Test(request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done;) {
        double waited = clock_seconds() - start;
        if (waited > SECONDS_BEFORE_NAPS)
            nanosleep(&(struct timespec){.tv_nsec = (long)(MIN(waited / 16, longest_nap) * 1e9)}, NULL);
    }
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Test completes a request */

/* Shards wait here for one that is still loading. */
static void all_gather(struct transport *self, const void *mine, size_t bytes, char *all, size_t stride)
{
    const struct over_mpi *mpi = (struct over_mpi *)self;
    MPI_Request request;
    MPI_Iallgather(mine, (int)bytes, MPI_BYTE, mpi->received, (int)bytes, MPI_BYTE, mpi->shards, &request);
    transport_wait(&request, LONGEST_NAP_SECONDS);
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(all + rank * stride, mpi->received + rank * bytes, bytes);
}

static void all_to_all(struct transport *self, const char *sent, size_t bytes, char *received, size_t stride)
{
    const struct over_mpi *mpi = (struct over_mpi *)self;
    char *outgoing = mpi->received + PIECE_BYTES;
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(outgoing + rank * bytes, sent + rank * stride, bytes);
    MPI_Alltoall(outgoing, (int)bytes, MPI_BYTE, mpi->received, (int)bytes, MPI_BYTE, mpi->shards);
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(received + rank * stride, mpi->received + rank * bytes, bytes);
}

static void all_reduce(struct transport *self, char *values, size_t count, size_t size)
{
    const struct over_mpi *mpi = (struct over_mpi *)self;
    MPI_Datatype type = size == sizeof(float) ? MPI_FLOAT : MPI_DOUBLE;
    if (count <= SMALL_SUM) {
        MPI_Allgather(values, (int)count, type, mpi->received, (int)count, type, mpi->shards);
        transport_sum(values, mpi->received, count * size, self->count, count, size);
        return;
    }
    struct range mine = range_split((int32_t)count, self->count, self->rank);
    for (int32_t rank = 0; rank < self->count; rank++) {
        struct range share = range_split((int32_t)count, self->count, rank);
        mpi->counts[rank] = share.count;
        mpi->starts[rank] = share.first;
        mpi->own_counts[rank] = mine.count;
        mpi->own_starts[rank] = rank * mine.count;
    }
    MPI_Alltoallv(values, mpi->counts, mpi->starts, type, mpi->received, mpi->own_counts, mpi->own_starts,
                  type, mpi->shards);
    transport_sum(values + mine.first * size, mpi->received, mine.count * size, self->count,
                  (size_t)mine.count, size);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE is such a pointer */
    MPI_Allgatherv(MPI_IN_PLACE, 0, type, values, mpi->counts, mpi->starts, type, mpi->shards);
}

/* Shards wait here for as long as the server is idle. */
static void broadcast(struct transport *self, void *data, size_t bytes)
{
    MPI_Request request;
    MPI_Ibcast(data, (int)bytes, MPI_BYTE, 0, ((struct over_mpi *)self)->shards, &request);
    transport_wait(&request, LONGEST_NAP_SECONDS);
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */

static void destroy(struct transport *self)
{
    struct over_mpi *mpi = (struct over_mpi *)self;
    free(mpi->received);
    free(mpi->counts);
    free(mpi);
}

struct transport *transport_over_mpi(MPI_Comm shards)
{
    int rank;
    int count;
    MPI_Comm_rank(shards, &rank);
    MPI_Comm_size(shards, &count);
    struct over_mpi *mpi = memory_new(1, sizeof *mpi);
    mpi->transport = (struct transport){all_reduce, all_gather, all_to_all, broadcast, destroy, rank, count};
    mpi->shards = shards;
    mpi->received = memory_new((size_t)count, PIECE_BYTES);
    mpi->counts = memory_new(4 * (size_t)count, sizeof(int));
    mpi->starts = mpi->counts + count;
    mpi->own_counts = mpi->starts + count;
    mpi->own_starts = mpi->own_counts + count;
    return &mpi->transport;
}
