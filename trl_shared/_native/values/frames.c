/* With channels last, the frames of a stack are interleaved, so they are compared and stored only
 * once they have been put side by side. */
#ifndef __clang__
#pragma GCC optimize("O3") /* GCC makes vector shuffles of these loops only at that level */
#endif

#include "values/values.h"

#define INLINE __attribute__((always_inline)) static inline

INLINE void transpose(char *restrict array, char *restrict frames, size_t runs, size_t stack,
                      size_t bytes, bool joins) {
    for (size_t run = 0; run < runs; run++)
        for (size_t frame = 0; frame < stack; frame++) {
            char *in_array = array + (run * stack + frame) * bytes;
            char *in_frame = frames + (frame * runs + run) * bytes;
            __builtin_memcpy(joins ? in_array : in_frame, joins ? in_frame : in_array, bytes);
        }
}

/* Constant sizes turn memcpy into one move, and let the compiler use vectors. */
INLINE void convert(const Codec *codec, char *array, char *frames, bool joins) {
    size_t runs = codec->runs, stack = codec->stack, bytes = codec->frame / runs;
    if (bytes == 1 && stack == 4)
        transpose(array, frames, runs, 4, 1, joins);
    else if (bytes == 1)
        transpose(array, frames, runs, stack, 1, joins);
    else if (bytes == 4)
        transpose(array, frames, runs, stack, 4, joins);
    else
        transpose(array, frames, runs, stack, bytes, joins);
}

void split_frames(const Codec *codec, const char *array, char *frames) {
    convert(codec, (char *)array, frames, false);
}

void join_frames(const Codec *codec, const char *frames, char *array) {
    convert(codec, array, (char *)frames, true);
}
