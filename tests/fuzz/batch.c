/* The input is a line of a batch's output. An id that can be read is spelt the same way again. */
#include "launcher/batch_line.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(const char *data, size_t size)
{
    struct buffer line = {0};
    buffer_append(&line, data, size);
    struct batch_id id;
    if (batch_line_read_id(&line, &id)) {
        CHECK(batch_line_may_be_cut(&line));
        CHECK(id.is_bare || strstr(line.data, batch_id_spell(&id).text) == line.data + strlen("{\"id\":\""));
    }
    CHECK(batch_line_is_failure(&line) || memmem(data, size, "\"error\":null", strlen("\"error\":null")));
    buffer_free(&line);
}
