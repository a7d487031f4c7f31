/* An arena of malloc'd blocks, and the jump that a failure takes. */
#include "coordinator/text/jinja/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/utf8.h"

/* AddressSanitizer sees an overrun only if each allocation is a block of its own. */
#ifdef __SANITIZE_ADDRESS__
#define SHARED_BLOCK_SIZE ((size_t)0)
#else
#define SHARED_BLOCK_SIZE (64 * KIB)
#endif

struct block {
    struct block *next;
    uint64_t data[];
};

struct room {
    char *used_end;
    char *end;
};

bool jinja_guard(struct context *context, void (*work)(struct context *, void *), void *argument,
                 struct error *error)
{
    context->error = error;
    if (setjmp(context->escape))
        return false;
    work(context, argument);
    return true;
}

void jinja_fail(struct context *context, const char *format, ...)
{
    char *message = context->error->message;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof context->error->message, format, arguments);
    va_end(arguments);
    if (context->line)
        error_prefix(context->error, "line %d", context->line);
    message[utf8_valid_prefix(message, strlen(message))] = '\0';
    longjmp(context->escape, 1);
}

void jinja_context_free(struct context *context)
{
    while (context->blocks) {
        struct block *next = context->blocks->next;
        free(context->blocks);
        context->blocks = next;
    }
}

static char *add_block(struct context *context, size_t size)
{
    struct block *block = memory_resize(NULL, sizeof *block + size, 1);
    block->next = context->blocks;
    context->blocks = block;
    return (char *)block->data;
}

static void require_memory(struct context *context, size_t size)
{
    if (context->memory > context->limits.memory || size > context->limits.memory - context->memory)
        jinja_fail(
            context,
            "the template needs more than %zu MiB of memory; shorten the conversation or fix the template",
            context->limits.memory / MIB);
}

static void *take(struct context *context, size_t size)
{
    require_memory(context, size);
    size_t aligned = ROUND_UP(size, sizeof(uint64_t));
    context->memory += aligned;
    if (size > SHARED_BLOCK_SIZE / 8)
        return add_block(context, size);
    if (aligned > context->unused_size) {
        context->unused = add_block(context, SHARED_BLOCK_SIZE);
        context->unused_size = SHARED_BLOCK_SIZE;
    }
    context->unused += aligned;
    context->unused_size -= aligned;
    return context->unused - aligned;
}

void *jinja_allocate(struct context *context, size_t size)
{
    return memset(take(context, MAX(size, 1)), 0, size);
}

void *jinja_extend(struct context *context, const void *run, size_t size, size_t added, struct room **room)
{
    struct room *old = *room;
    if (old && (const char *)run + size == old->used_end && added <= (size_t)(old->end - old->used_end)) {
        old->used_end += added;
        return (void *)run;
    }
    require_memory(context, added);
    size_t capacity = size + added + (size + added) / 2 + 16;
    *room = take(context, sizeof **room + capacity);
    char *copy = (char *)(*room + 1);
    **room = (struct room){copy + size + added, copy + capacity};
    return size ? memcpy(copy, run, size) : copy;
}
