/* The kernels, written once. Each instruction set's file includes this after it has defined:

   LANES              32-bit lanes in a vector
   VECTORS_AT_ONCE    vectors of rows that the matrix kernel keeps in registers
   QUERIES_AT_ONCE    queries that attention keeps in registers
   BYTE_ZERO_POINT    128 if block_dot wants 8-bit weights unsigned, else 0
   block_dot          start + the dot product of each lane's 32 weights with 32 inputs
   load_float16, widen, round_to_ints, store_bytes
   maximum_of, minimum_of, which give their second argument if either is NaN */
#include "team.h"

#include "matmul.h"

#include "attention.h"

#include "decoder.h"

#include "quantize.h"
