/* Collectives over MPI. MPI_Allreduce picks its order of additions by message size, so sums are made here. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "comm/host/transport.h"
#include "common/clock.h"
#include "common/memory.h"

/* Up to this many floats, one exchange of everything beats two exchanges of shares. */
#define SMALL_SUM 2048
#define SECONDS_BEFORE_NAPS 0.002
#define LONGEST_NAP_SECONDS 0.008

struct over_mpi {
    struct transport transport;
    float *received; /* a piece from every rank */
    int *counts;     /* [ranks] each */
    int *starts;
    int *own_counts;
    int *own_starts;
};

static void all_gather(struct transport *self, const void *mine, size_t bytes, char *all, size_t stride)
{
    char *received = (char *)((struct over_mpi *)self)->received;
    MPI_Allgather(mine, (int)bytes, MPI_BYTE, received, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
    for (int32_t rank = 0; rank < self->count; rank++)
        memcpy(all + rank * stride, received + rank * bytes, bytes);
}

static void all_reduce(struct transport *self, float *values, size_t count)
{
    const struct over_mpi *mpi = (struct over_mpi *)self;
    if (count <= SMALL_SUM) {
        MPI_Allgather(values, (int)count, MPI_FLOAT, mpi->received, (int)count, MPI_FLOAT, MPI_COMM_WORLD);
        transport_sum(values, mpi->received, count, self->count, count);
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
    MPI_Alltoallv(values, mpi->counts, mpi->starts, MPI_FLOAT, mpi->received, mpi->own_counts,
                  mpi->own_starts, MPI_FLOAT, MPI_COMM_WORLD);
    transport_sum(values + mine.first, mpi->received, (size_t)mine.count, self->count, (size_t)mine.count);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE is such a pointer */
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_FLOAT, values, mpi->counts, mpi->starts, MPI_FLOAT, MPI_COMM_WORLD);
}

/* MPI_Bcast would spin for as long as the server is idle. Naps grow with the wait, so they add little to it.
 */
static void broadcast(struct transport *self, void *data, size_t bytes)
{
    (void)self;
    MPI_Request request;
    MPI_Ibcast(data, (int)bytes, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    double start = clock_seconds();
    for (int done = 0; MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done;) {
        double waited = clock_seconds() - start;
        if (waited > SECONDS_BEFORE_NAPS)
            nanosleep(&(struct timespec){.tv_nsec = (long)(MIN(waited / 16, LONGEST_NAP_SECONDS) * 1e9)},
                      NULL);
    }
    MPI_Wait(&request,
             MPI_STATUS_IGNORE); /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker): it knows no MPI_Ibcast */
}

static void destroy(struct transport *self)
{
    struct over_mpi *mpi = (struct over_mpi *)self;
    free(mpi->received);
    free(mpi->counts);
    free(mpi);
}

struct transport *transport_over_mpi(int32_t rank, int32_t count)
{
    struct over_mpi *mpi = memory_new(1, sizeof *mpi);
    mpi->transport = (struct transport){all_reduce, all_gather, broadcast, destroy, rank, count};
    mpi->received = memory_new((size_t)count, PIECE_BYTES);
    mpi->counts = memory_new(4 * (size_t)count, sizeof(int));
    mpi->starts = mpi->counts + count;
    mpi->own_counts = mpi->starts + count;
    mpi->own_starts = mpi->own_counts + count;
    return &mpi->transport;
}
