/*
 * Written by outjax. Build with `cc -O2 -march=native -c codes.c`, and link with -lm.
 *
 * Arrays are row-major, with their type's alignment, and a scalar is a pointer too. Outputs
 * overlap nothing, except where one is said to share an input's memory. Scratch is aligned to 64
 * bytes and may hold anything. There is no allocation and no global state, so calls with their own
 * scratch can run at once. The result is 0, or one of the codes below, after which the outputs
 * mean nothing.
 */
#ifndef OUTJAX_codes_H
#define OUTJAX_codes_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CODES_OK 0

#define CODES_SCRATCH_BYTES 768
#define CODES_X_COUNT 192
#define CODES_OUTPUT_COUNT 128
/*
 * layer, from JAX.
 *
 *   in   x       int8[64, 3]
 *   out  output  int8[64, 2]
 *
 * For example:
 *   static int8_t x[192];
 *   static int8_t output[128];
 *   void *scratch = aligned_alloc(64, codes_scratch_bytes());
 *   int code = codes(x, output, scratch);
 */
int codes(const int8_t *x, int8_t *output, void *scratch);
size_t codes_scratch_bytes(void);

#ifdef __cplusplus
}
#endif

#endif
