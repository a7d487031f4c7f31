/* Anthropic's Messages API. anthropic.c reads a request, with anthropic_chat.c for its conversation, and
 * anthropic_reply.c writes the reply. */
#pragma once

#include "coordinator/api/call.h"
#include "coordinator/api/conversation.h"
#include "coordinator/api/item_stream.h"

struct anthropic_inference {
    struct inference inference;
    uint64_t id_bits; /* what the ids of its calls are made from */
    struct item_stream stream;
    bool has_started; /* message_start has been written */
};

/* Reads `system`, `messages`, `tools`, `tool_choice`, and the switches for thinking. */
bool anthropic_read_chat(struct conversation *conversation, const cJSON *body, struct error *error);

void anthropic_write(struct inference *inference, struct buffer *out);
void anthropic_write_event(struct inference *inference, struct choice *choice, struct buffer *out);
void anthropic_write_keep_alive(struct inference *inference, struct buffer *out);
