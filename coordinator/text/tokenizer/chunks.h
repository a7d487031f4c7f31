/* Cuts a long text into chunks that are encoded one by one, where Moonshot's tokenizer cuts it. No token
 * spans a cut, so the cuts change the ids. */
#pragma once

#include "coordinator/text/tokenizer/characters.h"

/* Both count characters. All zeros leaves a text whole. */
struct chunk_limits {
    size_t characters; /* the text is cut at each multiple of this */
    size_t run; /* the longest run of white space, or of anything else, in a chunk; at most the above */
};

/* Set the first two members, and leave the others zero. */
struct chunk_search {
    struct chunk_limits limits;
    struct slice text;
    size_t start; /* of the latest chunk, in bytes */
    size_t end;
    size_t characters; /* before `end` */
};

/* Moves to the next chunk, which is never empty. False at the end. */
bool chunk_search_next(struct chunk_search *search);
