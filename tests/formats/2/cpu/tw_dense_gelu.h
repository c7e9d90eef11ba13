/* tw_dense_gelu, for sse2 and up to 1 threads. Link with -ltw_dense_gelu. */
#ifndef tw_dense_gelu_H
#define tw_dense_gelu_H
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

/* Arrays are dense and row-major. One that is written must not overlap another. One that is
   empty may be null.
     in_X: float32[6, 12]
     in_W: float32[20, 12]
     in_bias: float32[20]
     out_Y: float32[6, 20]
   Returns 0, or a status for tw_dense_gelu_error. Any number of threads may call it at once. */
int tw_dense_gelu(const float *in_X, const float *in_W, const float *in_bias, float *out_Y);

/* Returns 0 if this CPU can run the kernel, or the status that a call would return. */
int tw_dense_gelu_check(void);

const char *tw_dense_gelu_error(int status);

/* The most threads that one call uses; 0 restores the default. */
void tw_dense_gelu_set_threads(int count);

#ifdef __cplusplus
}
#endif
#endif
