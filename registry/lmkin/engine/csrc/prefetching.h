/* Asking for memory ahead of its use. */

#define PREFETCH_BYTES 4096
#ifndef READS_IN_STREAMS
#define READS_IN_STREAMS 0
#endif

INLINE void prefetch(const void *address, size_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)address + ahead));
}

/* In streams, what comes next is the window after the one that an address lies in, from four places in turn. */
#define WINDOW 32768

/* Fetches as many bytes as these, but later ones. */
INLINE void fetch_lines(const uint8_t *start, size_t bytes, bool in_streams) {
    UNROLL_ALL for (size_t line = 0; line < bytes; line += 64) {
        uintptr_t at = (uintptr_t)start + line, stream = at / 64 % 4, step = at % WINDOW / 256;
        if (in_streams) prefetch((const void *)((at / WINDOW + 1) * WINDOW), stream * (WINDOW / 4) + step * 64);
        else prefetch(start, PREFETCH_BYTES + line);
    }
}

/* The same for a long stretch, whose lines then take one instruction each: they lie in four rows, `stride` apart. */
typedef struct {
    uintptr_t first, stride;
} Stretch;

INLINE Stretch stretch_after(const uint8_t *start, size_t bytes, bool in_streams, size_t ahead) {
    uintptr_t at = (uintptr_t)start;
    if (!in_streams) return (Stretch){at + ahead, bytes / 4};
    return (Stretch){(at / WINDOW + 1) * WINDOW + at % WINDOW / 4, WINDOW / 4};
}

INLINE void fetch_piece(Stretch stretch, size_t bytes, size_t piece, size_t pieces) {
    size_t lines = runs_in(bytes, 256) * 4;
    UNROLL for (size_t line = lines * piece / pieces; line < lines * (piece + 1) / pieces; line++) {
        prefetch((const void *)stretch.first, line % 4 * stretch.stride + line / 4 * 64);
    }
}
