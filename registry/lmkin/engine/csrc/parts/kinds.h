/* The kinds of part that the kernels can run. engine/coverage.py lists the fields that each is given. */
#include "attention.h"

#include "mlp.h"

#include "experts.h"

static const PartKind *const PART_KINDS[] = {&attention_kind, &mlp_kind, &experts_kind, NULL};
