/* Causal attention over the cache. Keys and values both lie in panels 32 wide, so one product serves both. */

/* out[row][0..31] = sum over k of factors[row][k] * panel[k][0..31]. */
typedef struct {
    const float *factors;
    const uint8_t *panel;
    float *out;
    size_t depth, factor_stride, out_stride;
} PanelProduct;

INLINE void multiply_panel_as(FloatType type, int rows, PanelProduct job) {
    size_t item = float_bytes(type);
    for (int column = 0; column < BLOCK; column += 2 * LANES) {
        Floats sums[QUERIES_AT_ONCE][2] = {0};
        for (size_t k = 0; k < job.depth; k++) {
            const uint8_t *line = job.panel + (k * BLOCK + column) * item;
            prefetch(line, PREFETCH_BYTES);
            if (2 * LANES * item > 64) prefetch(line, PREFETCH_BYTES + 64);
            Floats left = load_as(type, line), right = load_as(type, line + LANES * item);
            UNROLL for (int row = 0; row < rows; row++) {
                sums[row][0] += job.factors[row * job.factor_stride + k] * left;
                sums[row][1] += job.factors[row * job.factor_stride + k] * right;
            }
        }
        UNROLL for (int row = 0; row < rows; row++) {
            store(job.out + row * job.out_stride + column, sums[row][0]);
            store(job.out + row * job.out_stride + column + LANES, sums[row][1]);
        }
    }
}

static void multiply_panel(FloatType type, size_t rows, PanelProduct job) {
    UNROLL for (int size = QUERIES_AT_ONCE; size > 0; size--) for (; rows >= (size_t)size; rows -= size) {
        if (type == FLOAT32) multiply_panel_as(FLOAT32, size, job);
        else if (type == FLOAT16) multiply_panel_as(FLOAT16, size, job);
        else multiply_panel_as(BFLOAT16, size, job);
        job.factors += size * job.factor_stride;
        job.out += size * job.out_stride;
    }
}

/* What the items of one layer's attention share. */
typedef struct {
    const Decoder *decoder;
    const Layer *layer;
    size_t layer_index;
    float *qkv;
    const float *turns; /* for each token, the cosines and then the sines of its rotary angles */
    const float *query_scales;
} Attention;

/* A sequence's queries that share a key/value head are numbered token by token. A pass attends for some of them. */
typedef struct {
    size_t first_token, first, count;
} Pass;

/* Of the heads that belong to key/value head `head`: its queries, then its key, then its value. */
INLINE float *head_in(const Attention *job, const Token *token, size_t head, size_t member) {
    const Decoder *decoder = job->decoder;
    size_t group = decoder->heads / decoder->kv_heads;
    size_t number = decoder->grouped_qkv ? head * (group + 2) + member
                    : member < group     ? head * group + member
                                         : decoder->heads + (member - group) * decoder->kv_heads + head;
    return job->qkv + token->row * job->layer->qkv.rows + number * decoder->head_dim;
}

INLINE LayerCache head_cache(const Attention *job, const Sequence *sequence, size_t head) {
    size_t before = head * sequence->capacity * float_bytes(sequence->cache_type), size = job->decoder->head_dim;
    LayerCache cache = sequence->caches[job->layer_index];
    return (LayerCache){cache.keys + before * size, cache.values + before * blocks_in(size) * BLOCK};
}

static void norm_and_rotate(const Attention *job, Norm norm, const Token *token, float *restrict head) {
    if (norm.weight) normalize(norm, job->decoder->norm_eps, head, job->decoder->head_dim, head);
    Rotary rotary = job->decoder->rotaries[job->layer->rotary];
    size_t pairs = rotary.dims / 2;
    const float *restrict cosines = job->turns + token->row * rotary.dims, *restrict sines = cosines + pairs;
    for (size_t pair = 0; pair < pairs; pair++) {
        size_t first = rotary.interleaved ? 2 * pair : pair, second = rotary.interleaved ? first + 1 : first + pairs;
        float a = head[first], b = head[second];
        head[first] = a * cosines[pair] - b * sines[pair];
        head[second] = b * cosines[pair] + a * sines[pair];
    }
}

static void append(const Attention *job, const Token *token, size_t head) {
    const Sequence *sequence = token->sequence;
    LayerCache cache = head_cache(job, sequence, head);
    FloatType type = sequence->cache_type;
    size_t size = job->decoder->head_dim, group = job->decoder->heads / job->decoder->kv_heads, at = token->position;
    float *key = head_in(job, token, head, group), *value = head_in(job, token, head, group + 1);
    norm_and_rotate(job, job->layer->k_norm, token, key);
    for (size_t dim = 0; dim < size; dim++)
        store_as(type, cache.keys, (at / BLOCK * size + dim) * BLOCK + at % BLOCK, key[dim]);
    for (size_t panel = 0; panel < blocks_in(size); panel++)
        for (size_t lane = 0, dim = panel * BLOCK; lane < BLOCK; lane++, dim++)
            store_as(type, cache.values, (panel * sequence->capacity + at) * BLOCK + lane, dim < size ? value[dim] : 0);
}

INLINE size_t first_key(const Layer *layer, const Token *token) {
    return layer->window && token->position >= layer->window ? token->position + 1 - layer->window : 0;
}

/* Turns a query's scores for the keys from `start` to `end`, whole pages, into weights, and returns 1 / their sum.
   A key that it cannot see gets exactly 0, so the result does not depend on the other queries of the pass. */
static float weigh_keys(const Attention *job, const Token *token, size_t head, float *scores, size_t start,
                        size_t end) {
    const float *ranks = token->sequence->key_ranks;
    float slope = job->decoder->slopes ? job->decoder->slopes[head] : 0, cap = job->decoder->attention_softcap;
    size_t first = first_key(job->layer, token), last = token->position;
    for (size_t key = start; cap && key < end; key += LANES) store(scores + key, soft_cap(load(scores + key), cap));
    if (ranks) {
        float own = ranks[last];
        for (size_t key = first; key <= last; key++) {
            float hidden = ranks[key] != 0 ? 0 : -INFINITY;
            scores[key] += slope * (ranks[key] - own) + hidden;
        }
    } else if (slope != 0) {
        for (int key = first; key <= (int)last; key++) scores[key] += slope * (key - (int)last);
    }
    for (size_t key = start; key < first; key++) scores[key] = -INFINITY;
    for (size_t key = last + 1; key < end; key++) scores[key] = -INFINITY;
    return softmax(scores + start, end - start);
}

INLINE size_t attention_scratch(const Decoder *decoder, size_t longest) {
    return MAX_QUERIES * BLOCK * (blocks_in(decoder->head_dim) + blocks_in(longest) + 1);
}

/* Writes `out`'s floats, and its blocks too if a head is whole blocks. */
static void attend(const Attention *job, Pass pass, size_t head, float *scratch, const Inputs *out) {
    const Decoder *decoder = job->decoder;
    size_t size = decoder->head_dim, group = decoder->heads / decoder->kv_heads, stride = blocks_in(size) * BLOCK;
    const Token *tokens[MAX_QUERIES];
    size_t heads[MAX_QUERIES];
    float *vectors = scratch, *scores = scratch + MAX_QUERIES * stride, normalisers[MAX_QUERIES];
    for (size_t row = 0; row < pass.count; row++) {
        size_t member = (pass.first + row) % group;
        tokens[row] = &out->tokens[pass.first_token + (pass.first + row) / group], heads[row] = head * group + member;
        float *query = head_in(job, tokens[row], head, member);
        float scale = decoder->attention_scale * (job->query_scales ? job->query_scales[tokens[row]->row] : 1);
        norm_and_rotate(job, job->layer->q_norm, tokens[row], query);
        for (size_t dim = 0; dim < size; dim++) vectors[row * stride + dim] = query[dim] * scale;
    }
    const Sequence *sequence = tokens[0]->sequence;
    LayerCache cache = head_cache(job, sequence, head);
    size_t first = first_key(job->layer, tokens[0]), seen = tokens[pass.count - 1]->position + 1;
    size_t line = BLOCK * float_bytes(sequence->cache_type), start = first / BLOCK * BLOCK,
           end = blocks_in(seen) * BLOCK;
    size_t score_stride = end + 16; /* rows a power of two apart would evict each other from L1 */
    for (size_t key = start; key < end; key += BLOCK)
        multiply_panel(
            sequence->cache_type, pass.count,
            (PanelProduct){vectors, cache.keys + key / BLOCK * size * line, scores + key, size, stride, score_stride});
    for (size_t row = 0; row < pass.count; row++)
        normalisers[row] = weigh_keys(job, tokens[row], heads[row], scores + row * score_stride, start, end);
    for (size_t panel = 0; panel < blocks_in(size); panel++)
        multiply_panel(sequence->cache_type, pass.count,
                       (PanelProduct){scores + first, cache.values + (panel * sequence->capacity + first) * line,
                                      vectors + panel * BLOCK, seen - first, score_stride, stride});
    for (size_t row = 0; row < pass.count; row++) {
        size_t token = tokens[row] - out->tokens;
        float *result = out->floats + token * out->columns + heads[row] * size;
        for (size_t dim = 0; dim < size; dim++) result[dim] = vectors[row * stride + dim] * normalisers[row];
        if (size % BLOCK == 0) round_values(out, token, heads[row] * size, result, size);
    }
}
