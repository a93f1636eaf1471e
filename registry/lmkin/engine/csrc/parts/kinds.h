/* The kinds of part that the kernels can run. engine/coverage.py lists the fields that each is given. */
#include "attention.h"

#include "mlp.h"

#include "experts.h"

#include "recurrence.h"

#include "gated_delta.h"

#include "short_conv.h"

#include "layer_input.h"

static const PartKind *const PART_KINDS[] = {
    &attention_kind,       &mlp_kind,         &experts_kind, &gated_delta_kind, &short_conv_kind,
    &layer_embedding_kind, &layer_input_kind, NULL};
