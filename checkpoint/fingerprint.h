/* Hashes that tell weights apart. They do not resist deliberate collisions. */
#pragma once

#include "checkpoint/safetensors.h"

/* A rectangular block of a matrix of bytes. */
struct byte_block {
    const void *bytes; /* the block's first byte */
    size_t stride;     /* from one row to the next in `bytes` */
    struct range rows;
    size_t first_byte; /* the block's offset within a row of the whole matrix */
    size_t width;
};

/* A hash of a tensor's name, type and shape. */
uint64_t fingerprint_key(const struct tensor *tensor);

/* A matrix's fingerprint is the sum of its blocks' fingerprints, modulo 2^64, however the matrix is cut. So
 * each shard can hash what it loads. A change to one byte always changes the fingerprint; any other change is
 * missed with a chance of about 2^-32 at worst. */
uint64_t fingerprint_block(uint64_t key, struct byte_block block);

/* Reads and hashes every byte of every tensor. */
bool fingerprint_contents(const struct checkpoint *checkpoint, uint64_t *fingerprint, struct error *error);

/* Hashes each tensor's name and shape, and its first, middle and last bytes. It takes no time, and tells a
 * fine-tune from its base, but it misses a change to a few rows. */
uint64_t fingerprint_samples(const struct checkpoint *checkpoint);

/* Equal for two checkpoints on one host that have the very same files open. */
uint64_t fingerprint_files(const struct checkpoint *checkpoint);
