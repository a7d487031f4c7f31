/* Converts a message's content between its two forms: one string, with a placeholder for each image, and a
 * list of text and image parts. Runs on worker threads. */
#pragma once

#include "coordinator/api/prompt_images.h"

/* Makes the message's content a string. The images of its parts are added to `images`, and thinking
 * parts become its `reasoning_content`. */
bool message_content_join(cJSON *message, struct prompt_images *images, struct error *error);

/* Adds the body's top-level `images`, as ms-swift sends them. Call it after all messages are joined. The
 * images fill the placeholders in the text, and any left over go before the first user message. */
bool message_content_add_listed(cJSON *body, struct prompt_images *images, struct error *error);

/* Makes the content of each joined message a list of parts. `rules` is NULL for a chat without images. */
void message_content_split_all(const struct image_rules *rules, cJSON *messages);

/* An image's string: the holder itself, or its `url`, or one of Instill's two names for that. */
const cJSON *message_content_image_source(const cJSON *holder);

/* What joins parts: a line break, as in vLLM, unless they will be split again for the template. */
const char *message_content_separator(const struct prompt_images *images);

/* Claude Code starts its system prompt with a line that changes with each request, so nothing after it would
 * be found in the prefix cache. Returns the text after such a line. */
const char *message_content_skip_billing(const char *text);
