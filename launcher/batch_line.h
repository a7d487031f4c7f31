/* One line of a batch's output, in OpenAI's shape. */
#pragma once

#include "launcher/batch_identity.h"

/* `status` and `reply` are the server's, if the request has a route. False for a line that tells of a
 * failure, whose message is then in `failure`. */
bool batch_line_write(struct buffer *line, const struct batch_id *id, const struct batch_request *request,
                      long status, const struct buffer *reply, struct error *failure);

/* False if no run wrote the line. */
bool batch_line_read_id(const struct buffer *line, struct batch_id *id);
bool batch_line_is_failure(const struct buffer *line);
/* Whether these bytes may be the start of a line that a run did not finish. */
bool batch_line_may_be_cut(const struct buffer *text);
