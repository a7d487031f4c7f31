#include "coordinator/text/jinja/built_in_templates.h"

#include <string.h>

/* The build makes these from the files of the same names. */
extern const unsigned char template_deepseek_common[], template_deepseek_v32[], template_deepseek_v4[];
extern const size_t template_deepseek_common_size, template_deepseek_v32_size, template_deepseek_v4_size;

bool built_in_template(const char *model_type, struct buffer *out)
{
    bool is_v4 = strcmp(model_type, "deepseek_v4") == 0;
    if (!is_v4 && strcmp(model_type, "deepseek_v32") != 0)
        return false;
    buffer_append(out, template_deepseek_common, template_deepseek_common_size);
    if (is_v4)
        buffer_append(out, template_deepseek_v4, template_deepseek_v4_size);
    else
        buffer_append(out, template_deepseek_v32, template_deepseek_v32_size);
    return true;
}
