/* Stands in for libFuzzer in other builds: runs a target once on each file named. */
#include <stdio.h>

#include "tests/fuzz/fuzz.h"

int main(int count, char **arguments)
{
    for (int i = 1; i < count; i++) {
        puts(arguments[i]);
        fflush(stdout);
        FILE *file = fopen(arguments[i], "rb");
        CHECK(file && fseek(file, 0, SEEK_END) == 0);
        size_t size = (size_t)ftell(file);
        char *data = memory_new(size, 1);
        CHECK(fseek(file, 0, SEEK_SET) == 0 && fread(data, 1, size, file) == size && fclose(file) == 0);
        fuzz_one(data, size);
        free(data);
    }
    return 0;
}
