/* What the files that join and read quantized modules share. */
#pragma once

#include "base/types/quantize.h"
#include "checkpoint/quantized_tensor.h"

enum {
    MODULE_MAX_SIDE = 1 << 24
};

/* A module while it is joined. */
struct module {
    struct checkpoint *checkpoint;
    const char *name; /* of the tensor that holds the codes */
    int stem;         /* the length of the module's name, which is a prefix of `name` */
    char separator;   /* between that and the name of one of its tensors */
    struct quantized_tensor *matrix;
    struct error *error;
};

static inline bool tensor_has_type(const struct tensor *tensor, const char *type)
{
    return tensor && strcmp(tensor->stored_type, type) == 0;
}

/* E8M0 is also saved as plain bytes. */
static inline bool tensor_has_exponents(const struct tensor *tensor)
{
    return tensor_has_type(tensor, "F8_E8M0") || tensor_has_type(tensor, "U8");
}

static inline bool quantized_is_by_inputs(enum quantization_method method)
{
    return method == QUANTIZATION_GPTQ || method == QUANTIZATION_AWQ;
}

/* In a packed word of 32 bits. */
static inline int32_t quantized_word_codes(const struct quantized_tensor *tensor)
{
    return 4 * quantize_codes_per_byte(tensor->format);
}

/* Which four bits of an AWQ word hold one of its eight outputs. */
static inline int32_t quantized_awq_place(int32_t output)
{
    return output % 8 / 2 + output % 2 * 4;
}

/* The blocks of `size` that a range touches. */
static inline struct range quantized_blocks_of(struct range range, int32_t size)
{
    return (struct range){range.first / size,
                          DIVIDE_UP(range.first + range.count, size) - range.first / size};
}

/* quantized_module.c */

/* The whole name of one of its tensors, which the caller frees. */
char *module_tensor_name(const struct module *module, const char *leaf);
struct tensor *module_find(const struct module *module, const char *leaf);
/* Copies the tensor, and marks it as spare. */
bool module_take(const struct module *module, const char *leaf, bool required, struct tensor *copy);
/* Of a tensor whose type can be read. */
int64_t module_element_count(const struct tensor *tensor);
/* Checks a tensor, if it has a name. `type` is NULL for any float. Sizes of 1 may be left out in the file;
 * `tensor` gets them back. */
bool module_require(const struct module *module, struct tensor *tensor, const char *type, int64_t rows,
                    int64_t columns);
/* Also works out the groups. A `group_size` of 0 stands for all inputs. */
bool module_set_shape(const struct module *module, int64_t outputs, int64_t inputs);
/* The caller frees the result, which is NULL after a failure. A tensor that still has three axes is a
 * transposed stack. */
void *module_read_part(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                       struct range columns, struct error *error);

/* quantized_nf4.c */

bool nf4_describe(const struct module *module);
bool nf4_read_scales(const struct checkpoint *checkpoint, const struct quantized_tensor *tensor,
                     struct range rows, float *scales, struct error *error);

/* quantized_stack.c */

bool stack_describe(const struct module *module);
/* Reads bytes saved as [experts, columns, outputs] as if they were a matrix [experts * outputs, columns]. */
bool stack_read(const struct checkpoint *checkpoint, const struct tensor *tensor, struct range rows,
                struct range columns, uint8_t *out, struct error *error);
