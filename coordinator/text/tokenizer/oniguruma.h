/* tokenizer.json holds regular expressions for Oniguruma, in its Ruby syntax. PCRE2 accepts most of them, but
 * gives some another meaning: \s, \w, \b, \h, {n}+, {,n}, (?m), script names, and classes inside classes. */
#pragma once

#include "base/error.h"
#include "coordinator/text/tokenizer/characters.h"

/* Appends a pattern that means the same to PCRE2 in its UTF, UCP and MULTILINE modes. Syntax that has no
 * translation here is an error. */
bool oniguruma_translate(struct slice source, struct buffer *out, struct error *error);
