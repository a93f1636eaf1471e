/* The kernels, written once. Each instruction set's file includes this after it has defined:

   LANES              32-bit lanes in a vector
   VECTORS_AT_ONCE    vectors of rows that the matrix kernel keeps in registers
   QUERIES_AT_ONCE    queries that attention keeps in registers
   UNSIGNED_BYTES     whether add_dot wants 8-bit weights with 128 added
   SHORT_SUMS         whether add_dot sums in pairs of 16 bits. Then 8-bit weights go to wide_dot
   add_dot            total + start + the dot product of each lane's weights in some groups with their inputs
   look_up            table[byte] + offset for each byte
   gather             the grid's entry for each field, of one or two bytes, of each lane
   multiply_add       which is fused everywhere or nowhere
   IN_REGISTER        keeps the compiler from loading a vector again for each use
   alternate_lanes    the even or the odd lanes of one vector, then of another
   load_first         fewer floats than LANES, and zeros
   load_float16, widen, widen_bytes, round_to_ints, store_bytes
   maximum_of, minimum_of, which give their second argument if either is NaN */
#include "functions.h"

#include "prefetching.h"

#include "unpacking.h"

#include "inputs.h"

#include "matmul.h"

#include "floats.h"

#include "temporary.h"

#include "projection.h"

#include "task.h"

#include "parts/kinds.h"

#include "decoder.h"

#include "quantize.h"

#include "feedback.h"
