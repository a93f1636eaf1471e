/* The kernels, written once. Each instruction set's file includes this after it has defined:

   LANES              32-bit lanes in a vector
   VECTORS_AT_ONCE    vectors of rows, and
   TOKENS_AT_ONCE     tokens (1 or 2), whose sums the matrix kernel keeps in registers
   VECTORS_ALONE      vectors of rows whose weights fit in registers
   QUERIES_AT_ONCE    queries that attention keeps in registers
   UNSIGNED_BYTES     whether add_group wants 8-bit weights with 128 added
   SHORT_SUMS         whether add_group sums in pairs of 16 bits
   add_group          a sum + the dot product of each lane's four weights with a group of inputs
   whole_sum          such a sum in 32 bits
   add_halves         two such sums, each times a multiple that went through as_factor. It is optional
   look_up            table[byte] + offset for each byte
   gather             the grid's word for every fourth byte, and gather_pairs its two words
   multiply_add       which is fused everywhere or nowhere
   IN_REGISTER        keeps the compiler from loading a vector again for each use
   alternate_lanes    the even or the odd lanes of one vector, then of another
   load_first         fewer floats than LANES, and zeros
   load_float16, widen, widen_bytes, round_to_ints, store_sixteen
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

#include "codebook.h"

#include "panel.h"
