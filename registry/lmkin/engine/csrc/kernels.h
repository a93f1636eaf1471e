/* The kernels, written once. Each instruction set's file includes this after it has defined:

   LANES              32-bit lanes in a vector
   VECTORS_AT_ONCE    vectors of rows that the matrix kernel keeps in registers
   QUERIES_AT_ONCE    queries that attention keeps in registers
   UNSIGNED_BYTES     whether block_dot wants 8-bit weights with 128 added
   block_dot          start + the dot product of each lane's 32 weights with 32 inputs
   look_up_levels     LEVELS[byte] for each byte, as block_dot wants 8-bit weights
   alternate_lanes    the even or the odd lanes of one vector, then of another
   load_first         fewer floats than LANES, and zeros
   load_float16, widen, round_to_ints, store_bytes
   maximum_of, minimum_of, which give their second argument if either is NaN */
#include "functions.h"

#include "matmul.h"

#include "temporary.h"

#include "projection.h"

#include "task.h"

#include "parts/kinds.h"

#include "decoder.h"

#include "quantize.h"
