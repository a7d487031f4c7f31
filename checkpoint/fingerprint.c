/* The fingerprint of a matrix is linear in its bytes, so blocks of it can be hashed separately. A row is cut
 * into segments, and a segment into 32-bit words. Each word is multiplied by a random odd factor that depends
 * on its position in the segment. Each segment's sum is multiplied by a factor that depends on the segment's
 * position in the matrix. */
#include "checkpoint/fingerprint.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/activity.h"
#include "base/hash.h"

#define SEGMENT_WORDS ((size_t)2048)
#define WORD_BYTES sizeof(uint32_t)
#define SEGMENT_BYTES (SEGMENT_WORDS * WORD_BYTES)
#define READ_BYTES (256 * KIB)
#define SAMPLE_BYTES ((uint64_t)64)

static uint32_t word_factors[SEGMENT_WORDS];

static void make_word_factors(void)
{
    for (size_t i = 0; i < SEGMENT_WORDS; i++)
        word_factors[i] = (uint32_t)random_at(0, i) | 1;
}

static uint64_t sum_words(const uint8_t *bytes, const uint32_t *factors, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t word;
        memcpy(&word, bytes + i * WORD_BYTES, WORD_BYTES);
        sum += (uint64_t)word * factors[i];
    }
    return sum;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static uint64_t sum_words_avx2(const uint8_t *bytes, const uint32_t *factors,
                                                               size_t count)
{
    enum {
        VECTOR_WORDS = 8
    };
    /* The multiplication takes the low half of each 64-bit lane, which is every second word. */
    __m256i even = _mm256_setzero_si256();
    __m256i odd = even;
    size_t done = 0;
    for (; done + VECTOR_WORDS <= count; done += VECTOR_WORDS) {
        __m256i words = _mm256_loadu_si256((const __m256i_u *)(bytes + done * WORD_BYTES));
        __m256i by = _mm256_loadu_si256((const __m256i_u *)(factors + done));
        even = _mm256_add_epi64(even, _mm256_mul_epu32(words, by));
        odd =
            _mm256_add_epi64(odd, _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(by, 32)));
    }
    uint64_t lanes[4];
    _mm256_storeu_si256((__m256i_u *)lanes, _mm256_add_epi64(even, odd));
    return lanes[0] + lanes[1] + lanes[2] + lanes[3] +
           sum_words(bytes + done * WORD_BYTES, factors + done, count - done);
}
#endif

static uint64_t sum_words_fast(const uint8_t *bytes, const uint32_t *factors, size_t count)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return sum_words_avx2(bytes, factors, count);
#endif
    return sum_words(bytes, factors, count);
}

/* One byte's contribution to its segment's sum. It is used where a block holds only part of a word. */
static uint64_t byte_term(uint8_t byte, size_t place)
{
    return ((uint64_t)byte << (place % WORD_BYTES * 8)) * word_factors[place / WORD_BYTES];
}

/* `bytes` are those from `place` up to `end` of a segment. */
static uint64_t sum_segment(const uint8_t *bytes, size_t place, size_t end)
{
    uint64_t sum = 0;
    for (; place < end && place % WORD_BYTES != 0; place++)
        sum += byte_term(*bytes++, place);
    size_t words = (end - place) / WORD_BYTES;
    sum += sum_words_fast(bytes, word_factors + place / WORD_BYTES, words);
    bytes += words * WORD_BYTES;
    for (place += words * WORD_BYTES; place < end; place++)
        sum += byte_term(*bytes++, place);
    return sum;
}

uint64_t fingerprint_block(uint64_t key, struct byte_block block)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_word_factors);
    uint64_t sum = 0;
    for (int32_t row = 0; row < block.rows.count; row++) {
        uint64_t row_key = random_at(key, (uint64_t)block.rows.first + row);
        const uint8_t *bytes = (const uint8_t *)block.bytes + row * block.stride;
        for (size_t done = 0; done < block.width;) {
            size_t segment = (block.first_byte + done) / SEGMENT_BYTES;
            size_t place = (block.first_byte + done) % SEGMENT_BYTES;
            size_t length = MIN(block.width - done, SEGMENT_BYTES - place);
            sum += sum_segment(bytes + done, place, place + length) * (random_at(row_key, segment) | 1);
            done += length;
        }
    }
    return sum;
}

uint64_t fingerprint_key(const struct tensor *tensor)
{
    uint64_t key = hash_bytes(0, tensor->name, strlen(tensor->name) + 1);
    key = hash_bytes(key, tensor->stored_type, strlen(tensor->stored_type) + 1);
    return hash_bytes(key, tensor->shape, tensor->rank * sizeof *tensor->shape);
}

static uint64_t stored_bytes(const struct tensor *tensor)
{
    uint64_t bytes = (uint64_t)tensor->element_bytes;
    for (int32_t i = 0; i < tensor->rank; i++)
        bytes *= (uint64_t)tensor->shape[i];
    return bytes;
}

bool fingerprint_contents(const struct checkpoint *checkpoint, uint64_t *fingerprint, struct error *error)
{
    char *buffer = memory_new(READ_BYTES, 1);
    bool ok = true;
    *fingerprint = 0;
    for (size_t i = 0; ok && i < checkpoint->tensors.count; i++) {
        const struct tensor *tensor = &checkpoint->tensors.items[i];
        uint64_t key = fingerprint_key(tensor);
        uint64_t bytes = stored_bytes(tensor);
        *fingerprint += key;
        for (uint64_t done = 0; ok && done < bytes; done += READ_BYTES) {
            size_t length = MIN(bytes - done, READ_BYTES);
            ok = safetensors_read_bytes(checkpoint, tensor, done, length, buffer, error);
            *fingerprint += fingerprint_block(key, (struct byte_block){buffer, 0, {0, 1}, done, length});
            activity_note();
        }
    }
    free(buffer);
    return ok;
}

static uint64_t sample_tensor(uint64_t hash, const struct checkpoint *checkpoint, const struct tensor *tensor)
{
    hash = hash_bytes(hash, tensor->name, strlen(tensor->name));
    hash = hash_bytes(hash, tensor->shape, tensor->rank * sizeof *tensor->shape);
    uint64_t bytes = stored_bytes(tensor);
    uint64_t length = MIN(bytes, SAMPLE_BYTES);
    for (uint64_t half = 0; half <= 2; half++) {
        char sample[SAMPLE_BYTES];
        ssize_t count = pread(checkpoint->files.items[tensor->file].descriptor, sample, length,
                              (off_t)(tensor->offset + (bytes - length) * half / 2));
        hash = hash_bytes(hash, sample, (size_t)MAX(count, 0));
    }
    return hash;
}

uint64_t fingerprint_samples(const struct checkpoint *checkpoint)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        hash = sample_tensor(hash, checkpoint, &checkpoint->tensors.items[i]);
        activity_note();
    }
    return hash;
}

uint64_t fingerprint_files(const struct checkpoint *checkpoint)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < checkpoint->files.count; i++) {
        const struct stat *file = &checkpoint->files.items[i].opened;
        hash = random_at(random_at(hash, file->st_dev), file->st_ino);
    }
    return hash;
}
