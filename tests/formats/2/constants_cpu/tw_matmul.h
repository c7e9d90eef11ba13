/* tw_matmul, for sse2 and up to 1 threads. Link with -ltw_matmul. */
#ifndef tw_matmul_H
#define tw_matmul_H
#include <stdbool.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

/* Arrays are dense and row-major. One that is written must not overlap another. One that is
   empty may be null.
     in_A: float32[3, 4]
     out_C: float32[3, 5]
   Returns 0, or a status for tw_matmul_error. Any number of threads may call it at once. */
int tw_matmul(const float *in_A, float *out_C);

/* Returns 0 if this CPU can run the kernel, or the status that a call would return. */
int tw_matmul_check(void);

const char *tw_matmul_error(int status);

/* The most threads that one call uses; 0 restores the default. */
void tw_matmul_set_threads(int count);

#ifdef __cplusplus
}
#endif
#endif
