#include "launcher/batch_output.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DRAFT_SUFFIX ".retry"

static bool fail_to_write(const char *path, struct error *error)
{
    return FAIL(error, "cannot write %s: %s%s", path, strerror(errno),
                errno == EFBIG ? "; raise `ulimit -f`" : "");
}

static bool is_same_file(const struct stat *first, const struct stat *second)
{
    return first->st_dev == second->st_dev && first->st_ino == second->st_ino;
}

/* False at the end, where `line` holds any bytes that no line feed follows. */
static bool read_line(FILE *file, struct buffer *line)
{
    ssize_t length = getline(&line->data, &line->capacity, file);
    line->length = (size_t)MAX(length, 0);
    if (!line->data)
        return false;
    line->data[line->length] = '\0';
    return length > 0 && line->data[length - 1] == '\n';
}

/* Writes to the descriptor directly, since the stdio stream is used only for reading. */
static bool append(FILE *file, const struct buffer *line)
{
    for (size_t done = 0; done < line->length;) {
        ssize_t count = write(fileno(file), line->data + done, line->length - done);
        if (count < 0)
            return false;
        done += (size_t)count;
    }
    return true;
}

/* An fcntl lock is not inherited by the server process, which may outlast a run that is killed. */
static bool lock(FILE *file)
{
    return fcntl(fileno(file), F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0 ||
           (errno != EACCES && errno != EAGAIN);
}

static off_t size_of(FILE *file)
{
    struct stat status;
    return fstat(fileno(file), &status) == 0 ? status.st_size : 0;
}

/* For a file that is a mount point, as a container's volume may be, which nothing can replace. */
static bool copy_draft_into_file(struct batch_output *output)
{
    struct buffer line = {0};
    bool ok = ftruncate(fileno(output->file), 0) == 0;
    rewind(output->draft);
    while (ok && read_line(output->draft, &line))
        ok = append(output->file, &line);
    buffer_free(&line);
    return ok && !ferror(output->draft) && unlink(output->draft_path) == 0;
}

static bool put_draft_in_place(struct batch_output *output)
{
    if (fsync(fileno(output->draft)) != 0)
        return false;
    bool renamed = rename(output->draft_path, output->real_path) == 0;
    if (!renamed && !copy_draft_into_file(output))
        return false;
    fclose(renamed ? output->file : output->draft);
    output->file = renamed ? output->draft : output->file;
    output->draft = NULL;
    output->size = output->kept_size = size_of(output->file);
    return true;
}

/* Whether a run could have put the draft's line in place of the file's. */
static bool may_replace(const struct buffer *line, const struct buffer *drafted)
{
    struct batch_id id;
    struct batch_id drafted_id;
    return batch_line_read_id(line, &id) && batch_line_read_id(drafted, &drafted_id) &&
           (batch_line_is_failure(line) || id.request == drafted_id.request);
}

/* Appends the output's lines that the draft has not reached, and replaces the output with the draft. A draft
 * that does not belong to this output is left for the next draft to overwrite. */
static bool complete_draft(struct batch_output *output, struct error *error)
{
    struct buffer line = {0};
    struct buffer drafted = {0};
    rewind(output->file);
    rewind(output->draft);
    off_t whole_bytes = 0;
    bool belongs = true;
    while (belongs && read_line(output->draft, &drafted)) {
        belongs = read_line(output->file, &line) && may_replace(&line, &drafted);
        whole_bytes += (off_t)drafted.length;
    }
    belongs = belongs && batch_line_may_be_cut(&drafted);
    bool ok = !belongs || (!ferror(output->draft) && ftruncate(fileno(output->draft), whole_bytes) == 0);
    while (belongs && ok && read_line(output->file, &line))
        ok = append(output->draft, &line);
    ok = !belongs || (ok && !ferror(output->file) && put_draft_in_place(output)) ||
         fail_to_write(output->draft_path, error);
    if (output->draft)
        fclose(output->draft);
    output->draft = NULL;
    buffer_free(&drafted);
    buffer_free(&line);
    return ok;
}

static bool open_draft(struct batch_output *output, int flags)
{
    int draft =
        open(output->draft_path, flags | O_RDWR | O_APPEND | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    output->draft = draft < 0 ? NULL : fdopen(draft, "a+");
    if (output->draft)
        lock(output->draft);
    return output->draft;
}

static bool count_lines(struct batch_output *output, struct error *error)
{
    struct buffer line = {0};
    rewind(output->file);
    output->kept_size = 0;
    for (; read_line(output->file, &line); output->earlier++) {
        output->kept_size += (off_t)line.length;
        output->failed += batch_line_is_failure(&line);
    }
    output->written = output->earlier;
    bool ok =
        (!ferror(output->file) || FAIL(error, "cannot read %s: %s", output->path, strerror(errno))) &&
        (batch_line_may_be_cut(&line) ||
         FAIL(error,
              "line %zu of %s is no reply of a batch; choose another --output-file, or start again with "
              "--overwrite",
              output->earlier + 1, output->path));
    buffer_free(&line);
    return ok;
}

bool batch_output_open(struct batch_output *output, const char *path, bool overwrite,
                       const struct batch_input *input, struct error *error)
{
    struct stat own, other;
    bool exists = stat(path, &own) == 0;
    if (exists && fstat(fileno(input->file), &other) == 0 && is_same_file(&own, &other))
        return FAIL(error, "%s is both the input and the output; choose another --output-file", path);
    bool is_regular = !exists || S_ISREG(own.st_mode);
    *output = (struct batch_output){.path = path, .file = fopen(path, is_regular ? "a+e" : "we")};
    if (!output->file)
        return fail_to_write(path, error);
    if (!is_regular)
        return true;
    if (!lock(output->file))
        return FAIL(error, "another run is writing %s; wait for it, or choose another --output-file", path);

    /* /dev/stdout may lead to a file that has no name. */
    output->real_path = realpath(path, NULL);
    struct buffer draft_path = {0};
    buffer_printf(&draft_path, "%s" DRAFT_SUFFIX, output->real_path ? output->real_path : path);
    output->draft_path = buffer_release(&draft_path);
    output->is_regular = true;
    output->is_new = !exists;
    output->size = size_of(output->file);
    if (output->real_path && open_draft(output, 0) && !complete_draft(output, error))
        return false;
    output->kept_size = 0;
    return overwrite || count_lines(output, error);
}

bool batch_output_close(struct batch_output *output, struct error *error)
{
    bool ok = !output->file || batch_output_check(output, error);
    if (ok && output->draft)
        ok = complete_draft(output, error);
    if (ok && output->is_new && output->size == 0 && output->real_path)
        unlink(output->real_path);
    if (output->draft)
        fclose(output->draft);
    if (output->file && fclose(output->file) != 0 && ok)
        ok = fail_to_write(output->path, error);
    free(output->real_path);
    free(output->draft_path);
    return ok;
}

void batch_output_rewind(struct batch_output *output)
{
    if (output->is_regular)
        rewind(output->file);
}

bool batch_output_read(struct batch_output *output, struct buffer *line, struct error *error)
{
    return read_line(output->file, line) ||
           FAIL(error, "cannot read %s: %s", output->path,
                ferror(output->file) ? strerror(errno) : "it was cut short during the run");
}

bool batch_output_begin_draft(struct batch_output *output, struct error *error)
{
    struct stat status;
    if (!output->real_path || fstat(fileno(output->file), &status) != 0 ||
        !open_draft(output, O_CREAT | O_TRUNC))
        return fail_to_write(output->draft_path, error);
    /* Only root may change a file's owner. For other users this fails, and the draft stays their own. */
    if (fchown(fileno(output->draft), status.st_uid, status.st_gid) != 0)
        errno = 0;
    fchmod(fileno(output->draft), status.st_mode & ACCESSPERMS);
    output->written = output->failed = 0;
    rewind(output->file);
    return true;
}

static bool append_to_file(struct batch_output *output, const struct buffer *line, struct error *error)
{
    if (output->is_regular && output->size > output->kept_size &&
        ftruncate(fileno(output->file), output->kept_size) != 0)
        return fail_to_write(output->path, error);
    if (!append(output->file, line)) {
        fail_to_write(output->path, error);
        bool is_whole = output->is_regular && ftruncate(fileno(output->file), output->kept_size) == 0;
        output->size = is_whole ? output->kept_size : size_of(output->file);
        return false;
    }
    output->size = output->kept_size += (off_t)line->length;
    return true;
}

bool batch_output_write(struct batch_output *output, const struct buffer *line, struct error *error)
{
    if (!batch_output_check(output, error) ||
        !(output->draft ? append(output->draft, line) || fail_to_write(output->draft_path, error)
                        : append_to_file(output, line, error)))
        return false;
    output->written++;
    output->failed += batch_line_is_failure(line);
    return !output->draft || output->written < output->earlier || put_draft_in_place(output) ||
           fail_to_write(output->path, error);
}

bool batch_output_check(const struct batch_output *output, struct error *error)
{
    struct stat named, held;
    if (!output->is_regular)
        return true;
    if (stat(output->path, &named) != 0 || fstat(fileno(output->file), &held) != 0 ||
        !is_same_file(&named, &held))
        return FAIL(error, "%s was deleted or moved during the run", output->path);
    return held.st_size == output->size ||
           FAIL(error, "%s was changed by another program during the run", output->path);
}
