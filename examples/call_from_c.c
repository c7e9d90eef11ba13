/* tilewright export matmul:m=64,n=48,k=32 -o out
   gcc examples/call_from_c.c -Iout -Lout -ltw_matmul -Wl,-rpath,"$PWD/out" -o product */
#include <stdio.h>

#include "tw_matmul.h"

static float a[64][32], b[32][48], c[64][48];

int main(void) {
    for (int k = 0; k < 32; k++) a[63][k] = b[k][47] = k;
    int status = tw_matmul(*a, *b, *c);
    if (status) {
        fprintf(stderr, "%s\n", tw_matmul_error(status));
        return 1;
    }
    printf("%g\n", c[63][47]);
    return 0;
}
