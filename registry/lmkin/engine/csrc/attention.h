/* Causal attention over the cache. Keys and values both lie in panels 32 wide, so one product serves both. */

/* e^x, to about one part in ten million; exactly 0 below -87, where it would be subnormal. */
INLINE Floats exponential(Floats x) {
    Floats bounded = minimum_of(splat(88), maximum_of(splat(-87), x));
    Floats power = nearest(bounded * 1.44269504f);
    Floats rest = bounded - power * 0.693359375f + power * 2.12194440e-4f;
    static const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats result = splat(1.0f / 5040);
    UNROLL for (int term = 0; term < 7; term++) result = result * rest + series[term];
    return choose(x < -87, (Floats){0}, result * (Floats)((Words)(round_to_ints(power) + 127) << 23));
}

INLINE size_t cache_item_bytes(CacheType type) { return type == FLOAT32 ? 4 : 2; }

INLINE Floats load_cached(CacheType type, const uint8_t *address) {
    if (type == FLOAT32) return load(address);
    return type == FLOAT16 ? load_float16(address) : (Floats)(widen(address) << 16);
}

INLINE void store_cached(CacheType type, uint8_t *items, size_t index, float value) {
    if (type == FLOAT32) ((float *)items)[index] = value;
    else ((uint16_t *)items)[index] = type == FLOAT16 ? to_float16(value) : to_bfloat16(value);
}

/* out[row][0..31] = sum over k of factors[row][k] * panel[k][0..31]. */
typedef struct {
    const float *factors;
    const uint8_t *panel;
    float *out;
    size_t depth, factor_stride, out_stride;
} PanelProduct;

INLINE void multiply_panel_as(CacheType type, int rows, PanelProduct job) {
    size_t item = cache_item_bytes(type);
    for (int column = 0; column < BLOCK; column += 2 * LANES) {
        Floats sums[QUERIES_AT_ONCE][2] = {0};
        for (size_t k = 0; k < job.depth; k++) {
            const uint8_t *line = job.panel + (k * BLOCK + column) * item;
            __builtin_prefetch((const void *)((uintptr_t)line + PREFETCH_BYTES));
            if (2 * LANES * item > 64) __builtin_prefetch((const void *)((uintptr_t)line + PREFETCH_BYTES + 64));
            Floats left = load_cached(type, line), right = load_cached(type, line + LANES * item);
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

static void multiply_panel(CacheType type, size_t rows, PanelProduct job) {
    UNROLL for (int size = QUERIES_AT_ONCE; size > 0; size--) for (; rows >= (size_t)size; rows -= size) {
        if (type == FLOAT32) multiply_panel_as(FLOAT32, size, job);
        else if (type == FLOAT16) multiply_panel_as(FLOAT16, size, job);
        else multiply_panel_as(BFLOAT16, size, job);
        job.factors += size * job.factor_stride;
        job.out += size * job.out_stride;
    }
}

/* Turns the scores of the query at index `last` into weights, zero up to `end`, and returns 1 / their sum. */
static float softmax(float *scores, size_t last, size_t end, const float *key_ranks, float slope) {
    if (key_ranks) {
        float own = key_ranks[last];
        for (size_t key = 0; key <= last; key++) {
            float hidden = key_ranks[key] != 0 ? 0 : -INFINITY;
            scores[key] += slope * (key_ranks[key] - own) + hidden;
        }
    } else if (slope != 0) {
        for (int key = 0; key <= (int)last; key++) scores[key] += slope * (key - (int)last);
    }
    for (size_t key = last + 1; key < end; key++) scores[key] = -INFINITY;
    Floats peaks = splat(-1e30f), sums = {0};
    for (size_t key = 0; key < end; key += LANES) peaks = maximum_of(peaks, load(scores + key));
    float peak = REDUCE(Floats, peaks, maximum_of);
    for (size_t key = 0; key < end; key += LANES) {
        Floats weights = exponential(load(scores + key) - peak);
        store(scores + key, weights);
        sums += weights;
    }
    float sum = sum_lanes(sums);
    return sum == 0 ? 0 : 1 / sum; /* a padding token sees no key */
}

INLINE size_t qkv_width(const Decoder *decoder) { return (decoder->heads + 2 * decoder->kv_heads) * decoder->head_dim; }

/* The cache of one key/value head, counted through the batch. */
INLINE LayerCache head_cache(const Decoder *decoder, const Step *step, size_t layer, size_t head) {
    size_t before = head * step->capacity * cache_item_bytes(step->cache_type);
    return (LayerCache){(uint8_t *)step->caches[layer].keys + before * decoder->head_dim,
                        (uint8_t *)step->caches[layer].values + before * blocks_in(decoder->head_dim) * BLOCK};
}

INLINE void rotate(const Decoder *decoder, const float *restrict turns, float *restrict head) {
    size_t pairs = decoder->rotary_dims / 2;
    const float *cosines = turns, *sines = turns + pairs;
    for (size_t pair = 0; pair < pairs; pair++) {
        size_t first = decoder->interleaved ? 2 * pair : pair,
               second = decoder->interleaved ? first + 1 : first + pairs;
        float a = head[first], b = head[second];
        head[first] = a * cosines[pair] - b * sines[pair];
        head[second] = b * cosines[pair] + a * sines[pair];
    }
}

/* Appends one head's new keys, rotated, and values. */
static void append(const Decoder *decoder, const Step *step, size_t layer, size_t head, float *qkv,
                   const float *turns) {
    LayerCache cache = head_cache(decoder, step, layer, head);
    size_t size = decoder->head_dim;
    for (size_t offset = 0; offset < step->length; offset++) {
        size_t token = head / decoder->kv_heads * step->length + offset, position = step->past + offset;
        float *key = qkv + token * qkv_width(decoder) + (decoder->heads + head % decoder->kv_heads) * size;
        const float *value = key + decoder->kv_heads * size;
        rotate(decoder, turns + token * decoder->rotary_dims, key);
        for (size_t dim = 0; dim < size; dim++)
            store_cached(step->cache_type, cache.keys, (position / BLOCK * size + dim) * BLOCK + position % BLOCK,
                         key[dim]);
        for (size_t panel = 0; panel < blocks_in(size); panel++)
            for (size_t lane = 0, dim = panel * BLOCK; lane < BLOCK; lane++, dim++)
                store_cached(step->cache_type, cache.values, (panel * step->capacity + position) * BLOCK + lane,
                             dim < size ? value[dim] : 0);
    }
}

INLINE size_t attention_scratch(const Decoder *decoder, const Step *step) {
    return MAX_QUERIES * BLOCK * (blocks_in(decoder->head_dim) + blocks_in(step->past + step->length) + 1);
}

/* The queries that share a key/value head are numbered token by token. This attends for `count` of them. */
static void attend(const Decoder *decoder, const Step *step, size_t layer, size_t head, size_t first, size_t count,
                   const float *qkv, const float *turns, float *scratch, float *out) {
    LayerCache cache = head_cache(decoder, step, layer, head);
    size_t size = decoder->head_dim, group = decoder->heads / decoder->kv_heads, sequence = head / decoder->kv_heads;
    size_t line = BLOCK * cache_item_bytes(step->cache_type), stride = blocks_in(size) * BLOCK;
    size_t seen = step->past + (first + count - 1) / group + 1, end = blocks_in(seen) * BLOCK;
    size_t score_stride = end + 16; /* rows a power of two apart would evict each other from L1 */
    float *vectors = scratch, *scores = scratch + MAX_QUERIES * stride, normalisers[MAX_QUERIES];
    size_t tokens[MAX_QUERIES], heads[MAX_QUERIES];

    for (size_t row = 0; row < count; row++) {
        tokens[row] = sequence * step->length + (first + row) / group;
        heads[row] = head % decoder->kv_heads * group + (first + row) % group;
        const float *query = qkv + tokens[row] * qkv_width(decoder) + heads[row] * size;
        float scale = (step->query_scales ? step->query_scales[tokens[row]] : 1) / sqrtf(size);
        for (size_t dim = 0; dim < size; dim++) vectors[row * stride + dim] = query[dim] * scale;
        rotate(decoder, turns + tokens[row] * decoder->rotary_dims, vectors + row * stride);
    }
    for (size_t page = 0; page < blocks_in(seen); page++)
        multiply_panel(step->cache_type, count,
                       (PanelProduct){vectors, (uint8_t *)cache.keys + page * size * line, scores + page * BLOCK, size,
                                      stride, score_stride});
    const float *key_ranks = step->key_ranks ? step->key_ranks + sequence * (step->past + step->length) : NULL;
    for (size_t row = 0; row < count; row++)
        normalisers[row] = softmax(scores + row * score_stride, step->past + (first + row) / group, end, key_ranks,
                                   decoder->slopes ? decoder->slopes[heads[row]] : 0);
    for (size_t panel = 0; panel < blocks_in(size); panel++)
        multiply_panel(step->cache_type, count,
                       (PanelProduct){scores, (uint8_t *)cache.values + panel * step->capacity * line,
                                      vectors + panel * BLOCK, seen, score_stride, stride});
    for (size_t row = 0; row < count; row++) {
        float *result = out + (tokens[row] * decoder->heads + heads[row]) * size;
        for (size_t dim = 0; dim < size; dim++) result[dim] = vectors[row * stride + dim] * normalisers[row];
    }
}
