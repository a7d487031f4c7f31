#include "base/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log_format.h"
#include "base/log_queue.h"
#include "base/memory.h"
#include "base/utf8.h"

static _Atomic uint64_t lost_lines;

/* Whether a terminal or an editor would act on this code point, by breaking the line or reversing the
 * text. */
static bool is_unicode_control(int32_t code)
{
    return (code >= 0x80 && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

static void append_escaped(struct buffer *line, const char *text, size_t length)
{
    for (size_t at = 0, bytes; at < length; at += bytes) {
        int32_t code;
        bytes = utf8_next(text + at, length - at, &code);
        if (is_unicode_control(code) || code == 0x7F)
            buffer_printf(line, "\\u%04x", (unsigned)code);
        else if (code >= ' ')
            buffer_append(line, text + at, bytes);
        else
            for (size_t i = 0; i < bytes; i++)
                buffer_printf(line, "\\x%02x", (unsigned char)text[at + i]);
    }
}

static void append_as_text(struct buffer *line, const char *level, const struct buffer *message,
                           const char *fields)
{
    time_t now = time(NULL);
    struct tm local;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%F %T", localtime_r(&now, &local));
    buffer_printf(line, "%s %s ", stamp, level);
    buffer_append(line, message->data, message->length);
    buffer_append_string(line, fields);
}

static void append_as_json(struct buffer *line, const char *level, const struct buffer *message,
                           const char *fields)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct tm utc;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    buffer_printf(line, "{\"time\":\"%s.%03ldZ\",\"level\":\"%s\",\"host\":", stamp, now.tv_nsec / 1000000,
                  level);
    json_write_string(line, host);
    buffer_printf(line, ",\"pid\":%d,\"message\":", (int)getpid());
    json_write_bytes(line, buffer_text(message), message->length);
    buffer_printf(line, "%s}", fields);
}

/* In JSON, all that is left to escape lies within strings, where \uXXXX is valid. */
static void append_line(struct buffer *lines, const char *level, const struct buffer *message,
                        const char *fields)
{
    struct buffer line = {0};
    (log_format_is_json() ? append_as_json : append_as_text)(&line, level, message, fields);
    append_escaped(lines, line.data, line.length);
    buffer_append_byte(lines, '\n');
    buffer_free(&line);
}

static void write_message(const char *level, const struct buffer *message, const char *fields)
{
    struct buffer lines = {0};
    uint64_t lost = atomic_exchange(&lost_lines, 0);
    if (lost > 0) {
        struct buffer warning = {0};
        buffer_printf(&warning, "lines were lost while nobody read the log: %" PRIu64, lost);
        append_line(&lines, "WARNING", &warning, "");
        buffer_free(&warning);
    }
    append_line(&lines, level, message, fields);
    if (!log_queue_add(&lines))
        lost_lines += lost + 1;
    buffer_free(&lines);
}

void log_info_with_fields(const char *message, const struct buffer *fields)
{
    struct buffer text = {0};
    buffer_append_string(&text, message);
    write_message("INFO", &text, buffer_text(fields));
    buffer_free(&text);
}

static void write_line(const char *level, const char *format, va_list arguments)
{
    char *message;
    int length = vasprintf(&message, format, arguments);
    if (length < 0)
        return;
    write_message(level, &(struct buffer){.data = message, .length = (size_t)length}, "");
    free(message);
}

#define DEFINE_LEVEL(function, level)         \
    void function(const char *format, ...)    \
    {                                         \
        va_list arguments;                    \
        va_start(arguments, format);          \
        write_line(level, format, arguments); \
        va_end(arguments);                    \
    }

DEFINE_LEVEL(log_info, "INFO")
DEFINE_LEVEL(log_warning, "WARNING")
DEFINE_LEVEL(log_error, "ERROR")

struct size_text size_text(uint64_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        value /= 1024;
    struct size_text result;
    snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return result;
}
