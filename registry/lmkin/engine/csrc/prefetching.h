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
