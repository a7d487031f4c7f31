#include "coordinator/text/tokenizer/chunks.h"

/* Python's isspace, which adds the four ASCII separators to Unicode's white space. */
static bool is_python_space(int32_t code)
{
    return character_is_space(code) || (code >= 0x1C && code <= 0x1F);
}

bool chunk_search_next(struct chunk_search *search)
{
    struct slice text = search->text;
    search->start = search->end;
    if (search->limits.run == 0 || text.length <= search->limits.run) {
        search->end = text.length;
        return search->start < search->end;
    }
    size_t room = search->limits.characters - search->characters % search->limits.characters;
    size_t run = 0;
    bool in_spaces = false;
    for (size_t next = search->end; room > 0 && next < text.length; room--) {
        bool is_space = is_python_space(slice_next(text, &next));
        run = is_space == in_spaces ? run + 1 : 1;
        in_spaces = is_space;
        if (run > search->limits.run)
            break;
        search->end = next;
        search->characters++;
    }
    return search->start < search->end;
}
