/* Decides what becomes of the lines that an output already holds. */
#pragma once

#include "launcher/batch_identity.h"
#include "launcher/batch_output.h"

enum batch_verdict {
    BATCH_REFUSE, /* the line belongs to another input, or was made with other weights, files or flags */
    BATCH_KEEP,
    BATCH_ASK_AGAIN,
};

struct batch_survey {
    size_t to_ask_again;
    size_t bare; /* kept lines that do not say what they were made with */
};

/* The ways in which a user may have written the name of MODEL's folder, the given one first. */
struct name_list batch_model_spellings(const char *model);

struct batch_resume {
    struct batch_input *input;
    struct batch_output *output;
    struct name_list model_spellings;
    /* NULL until the server is ready. While it is NULL, only the requests are compared. */
    struct batch_identity *identity;
};

/* `line` is the output's line at the place of `request`, which is the last that the input gave. */
enum batch_verdict batch_resume_judge(const struct batch_resume *resume, const struct batch_request *request,
                                      const struct buffer *line, struct error *error);
/* Judges every line, changes nothing, and leaves the input after their requests. */
bool batch_resume_survey(const struct batch_resume *resume, struct batch_survey *survey, struct error *error);
