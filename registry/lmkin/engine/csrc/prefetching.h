/* Asking for memory ahead of its use. */

#define PREFETCH_BYTES 4096
#ifndef READS_IN_STREAMS
#define READS_IN_STREAMS 0
#endif

INLINE void prefetch(const void *address, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
}

/* Fetches the 32 KB after the 32 KB that `line` lies in, from four places in turn. */
INLINE void prefetch_in_streams(const uint8_t *line) {
    uintptr_t window = 32768, streams = 4, at = (uintptr_t)line;
    uintptr_t stream = at / 64 % streams, step = at % window / 64 / streams;
    prefetch((const void *)((at / window + 1) * window), stream * (window / streams) + step * 64);
}

/* For the bytes from `from` to `to` after `start`, which are constants, fetches as many that come later. */
INLINE void fetch_ahead(const uint8_t *start, size_t from, size_t to, bool in_streams, size_t ahead) {
    UNROLL_ALL for (size_t line = runs_in(from, 64); line < runs_in(to, 64); line++) {
        if (in_streams) prefetch_in_streams(start + 64 * line);
        else prefetch(start, ahead + 64 * line);
    }
}
