/* Rewrites of the history that agents send, for templates that would raise an error on it. They are as in
 * chat_rewrites.h, but need no probe. Each changes a past turn in the same way however many turns follow it,
 * so the prompt keeps its prefix. */
#pragma once

#include "coordinator/api/chat_rewrites.h"

/* Calls and their results get new ids, and a result the name of its tool. The ids have the form that the
 * model's format names, or else nine letters and digits. */
chat_rewrite rewrite_call_ids;
/* Tools get the description, parameters, properties and types that they lack. */
chat_rewrite rewrite_complete_tools;
/* Arguments that are no JSON object become the one member of an object. */
chat_rewrite rewrite_damaged_arguments;
/* Arguments become JSON text. */
chat_rewrite rewrite_arguments_as_text;
/* An assistant's message without reasoning gets an empty one. */
chat_rewrite rewrite_add_empty_reasoning;
/* Text beside calls is added to the message's reasoning, if it has both. */
chat_rewrite rewrite_text_into_reasoning;
/* A user's text that follows a tool's result is added to that result. */
chat_rewrite rewrite_user_into_result;
