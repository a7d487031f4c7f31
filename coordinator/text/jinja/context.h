/* The memory, budget and error state of one compilation or one render. Everything is allocated from the
 * context and freed with it, so a failure can longjmp straight back to jinja_guard without a leak. */
#pragma once

#include <setjmp.h>

#include "coordinator/text/jinja/jinja.h"

/* Initialize it with only `limits` set. */
struct context {
    struct jinja_limits limits;
    uint64_t steps;
    size_t memory;
    int32_t depth;
    int32_t line; /* of the template, for errors */

    struct block *blocks;
    char *unused; /* the rest of the newest shared block */
    size_t unused_size;

    jmp_buf escape;
    struct error *error;
};

/* Runs `work`, and returns false if it called jinja_fail. */
bool jinja_guard(struct context *context, void (*work)(struct context *, void *), void *argument,
                 struct error *error);
void jinja_fail(struct context *context, const char *format, ...) PRINTF_LIKE(2) __attribute__((noreturn));
void jinja_context_free(struct context *context);

/* Returns zeroed memory. */
void *jinja_allocate(struct context *context, size_t size) __attribute__((returns_nonnull));

/* The spare capacity after a run of bytes. Runs are immutable and may share a prefix: the first to be
 * extended takes the room, and any other is copied. That makes `total = total + piece` in a loop linear. */
struct room;

/* Returns a run that starts with the `size` bytes of `run` and has `added` more for the caller to fill. */
void *jinja_extend(struct context *context, const void *run, size_t size, size_t added, struct room **room)
    __attribute__((returns_nonnull));

static inline void jinja_spend(struct context *context, uint64_t steps)
{
    context->steps += steps;
    if (context->steps > context->limits.steps)
        jinja_fail(context,
                   "the template ran for more than %llu steps; shorten the conversation or fix the template",
                   (unsigned long long)context->limits.steps);
}

/* Charges for one quick pass over `bytes` bytes. */
static inline void jinja_spend_bytes(struct context *context, size_t bytes)
{
    jinja_spend(context, 1 + bytes / 8);
}

/* Every recursive function brackets its recursion with these two. */
static inline void jinja_enter(struct context *context)
{
    jinja_spend(context, 1);
    if (++context->depth > context->limits.depth)
        jinja_fail(context,
                   "the template nests more than %d deep; look for a macro or value that contains itself",
                   context->limits.depth);
}

static inline void jinja_leave(struct context *context)
{
    context->depth--;
}
