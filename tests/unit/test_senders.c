/* Connections that stream through the sender threads. The test plays the handlers and the clients, over
 * socket pairs, and turns the event loop itself, so it decides what happens while a channel is lent. */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/numbers.h"
#include "coordinator/http/connection.h"
#include "tests/unit/unit.h"

enum {
    CROWD = 200, /* several batches of writes */
    THREADS = 4,
    DEADLINE_SECONDS = 120, /* only a failing test waits this long */
};

struct stream {
    struct connection *connection; /* NULL once its answer has ended */
    int client;
    bool is_lost;
    bool has_ended; /* the client has read the end of its input */
    struct buffer sent;
    struct buffer received;
};

static struct connections pool;
static struct stream streams[CROWD];
static int32_t stream_count;
static size_t unanswered_before; /* not 0 after a test that failed */

static void end_answer(struct stream *stream)
{
    connection_end_answer(stream->connection);
    stream->connection = NULL;
}

static void on_lost(void *argument)
{
    struct stream *stream = argument;
    stream->is_lost = true;
    end_answer(stream);
}

static void on_head(void *unused, struct connection *connection)
{
    (void)unused, (void)connection;
}

static void on_request(void *unused, struct connection *connection)
{
    (void)unused;
    streams[stream_count].connection = connection;
    connection_begin_answer(connection);
    connection_watch(connection, on_lost, &streams[stream_count]);
}

static void send_event(struct stream *stream, size_t length)
{
    size_t start = stream->sent.length;
    char *bytes = buffer_extend(&stream->sent, length);
    for (size_t i = 0; i < length; i++)
        bytes[i] = (char)random_at((uint64_t)(stream - streams), start + i);
    connection_check_backlog(stream->connection);
    connection_stream(stream->connection, bytes, length);
}

static void receive(struct stream *stream, size_t most)
{
    char bytes[4096];
    ssize_t count = recv(stream->client, bytes, MIN(most, sizeof bytes), 0);
    stream->has_ended |= count == 0;
    buffer_append(&stream->received, bytes, (size_t)MAX(count, 0));
}

static void turn(void)
{
    event_base_loop(pool.loop, EVLOOP_NONBLOCK | EVLOOP_ONCE);
}

static void receive_all(struct stream *stream)
{
    while (stream->received.length < stream->sent.length && !stream->has_ended) {
        turn();
        receive(stream, SIZE_MAX);
    }
    assert_int_equal(stream->received.length, stream->sent.length);
    assert_memory_equal(stream->received.data, stream->sent.data, stream->sent.length);
}

/* Each has had its first event. The kernel holds about twice `socket_bytes` for a client. */
static void open_streams(int32_t count, int socket_bytes, int32_t unsent_bytes)
{
    static const char request[] = "GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";
    alarm(DEADLINE_SECONDS);
    unanswered_before = connections_unanswered();
    pool = (struct connections){.loop = event_base_new(),
                                .limits = {.header_bytes = 1024,
                                           .unsent_bytes = unsent_bytes,
                                           .buffered_bytes = GIB,
                                           .receive_timeout = DEADLINE_SECONDS,
                                           .send_timeout = DEADLINE_SECONDS},
                                .events = {on_head, on_request}};
    connections_init(&pool);
    senders_grow(pool.senders, THREADS);
    for (stream_count = 0; stream_count < count; stream_count++) {
        int pair[2];
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
        setsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, &socket_bytes, sizeof socket_bytes);
        assert_int_equal(write(pair[1], request, strlen(request)), strlen(request));
        streams[stream_count] = (struct stream){.client = pair[1]};
        connections_add(&pool, pair[0], "test");
        send_event(&streams[stream_count], 10);
        receive_all(&streams[stream_count]);
    }
}

static void close_streams(void)
{
    connections_close(&pool);
    assert_int_equal(pool.budget.used, 0);
    assert_int_equal(pool.streams, 0);
    assert_int_equal(connections_unanswered(), unanswered_before);
    event_base_free(pool.loop);
    for (int32_t i = 0; i < stream_count; i++) {
        close(streams[i].client);
        buffer_free(&streams[i].sent);
        buffer_free(&streams[i].received);
    }
}

static bool is_written_at_once(struct stream *stream)
{
    send_event(stream, 100);
    receive(stream, SIZE_MAX);
    return stream->received.length == stream->sent.length;
}

UNIT_TEST(only_a_crowd_waits_for_the_senders)
{
    open_streams(CROWD, 65536, MIB);
    assert_false(is_written_at_once(&streams[0]));
    receive_all(&streams[0]);
    for (int32_t i = 2; i < CROWD; i++)
        end_answer(&streams[i]);
    assert_true(is_written_at_once(&streams[1]));
    close_streams();
}

/* The sockets are small and the clients slow, so many writes are taken only in part. */
UNIT_TEST(every_stream_arrives_whole_and_in_order)
{
    open_streams(CROWD, 2048, MIB);
    for (uint64_t i = 0; i < 20000; i++) {
        struct stream *stream = &streams[random_at(1, i / 2) % CROWD];
        uint64_t size = random_at(2, i);
        send_event(stream, 1 + size / 64 % (size % 64 == 0 ? 40000 : 300));
        receive(&streams[random_at(3, i) % CROWD], 1 + random_at(4, i) % 2000);
        if (random_at(5, i) % 300 == 0)
            turn();
    }
    for (int32_t i = 0; i < CROWD; i++) {
        send_event(&streams[i], 100);
        end_answer(&streams[i]);
    }
    for (int32_t i = 0; i < CROWD; i++) {
        receive_all(&streams[i]);
        while (!streams[i].has_ended) {
            turn();
            receive(&streams[i], SIZE_MAX);
        }
        assert_int_equal(streams[i].received.length, streams[i].sent.length);
    }
    close_streams();
}

/* Choices of one request take turns with other streams, so their events pile up behind one loan. */
UNIT_TEST(waiting_for_a_loan_is_not_falling_behind)
{
    open_streams(CROWD, 65536, 1000);
    for (int32_t i = 0; i < 100; i++)
        send_event(&streams[i % 2], 300);
    receive_all(&streams[0]);
    receive_all(&streams[1]);
    assert_false(streams[0].is_lost || streams[1].is_lost);
    close_streams();
}

UNIT_TEST(a_client_that_reads_nothing_is_dropped)
{
    open_streams(CROWD, 2048, 10000);
    while (!streams[0].is_lost) {
        assert_in_range(streams[0].sent.length, 0, 30000);
        send_event(&streams[0], 300);
        send_event(&streams[1], 300);
        receive_all(&streams[1]);
    }
    assert_false(streams[1].is_lost);
    close_streams();
}

UNIT_TEST(clients_may_leave_while_their_channels_are_lent)
{
    open_streams(CROWD, 65536, MIB);
    for (int32_t i = 0; i < CROWD; i++) {
        send_event(&streams[i], 300);
        if (i % 2 == 1)
            shutdown(streams[i].client, SHUT_RDWR);
    }
    for (int32_t i = 0; i < CROWD; i += 2) {
        receive_all(&streams[i]);
        while (!streams[i + 1].is_lost)
            turn();
    }
    close_streams();
}

UNIT_TEST(closing_the_server_finishes_the_writes_that_are_lent)
{
    open_streams(CROWD, 65536, MIB);
    send_event(&streams[0], 300);
    int client = dup(streams[0].client);
    close_streams();
    char bytes[400];
    assert_int_equal(read(client, bytes, sizeof bytes), 300);
    close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_crowd_waits_for_the_senders),
        cmocka_unit_test(every_stream_arrives_whole_and_in_order),
        cmocka_unit_test(waiting_for_a_loan_is_not_falling_behind),
        cmocka_unit_test(a_client_that_reads_nothing_is_dropped),
        cmocka_unit_test(clients_may_leave_while_their_channels_are_lent),
        cmocka_unit_test(closing_the_server_finishes_the_writes_that_are_lent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
