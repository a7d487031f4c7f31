#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "common/buffer.h"
#include "common/memory.h"

static void write_line(const char *level, const char *format, va_list arguments)
{
    char message[2048];
    vsnprintf(message, sizeof message, format, arguments);

    time_t now = time(NULL);
    struct tm local;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%F %T", localtime_r(&now, &local));

    struct buffer line = {0};
    buffer_printf(&line, "%s %s ", stamp, level);
    for (const char *at = message; *at; at++) {
        if ((unsigned char)*at < 0x20 || *at == 0x7F)
            buffer_printf(&line, "\\x%02x", (unsigned)*at);
        else
            buffer_append_byte(&line, *at);
    }
    buffer_append_byte(&line, '\n');
    fwrite(line.data, 1, line.length, stderr);
    buffer_free(&line);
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
