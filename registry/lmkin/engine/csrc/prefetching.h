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

/* What to fetch while some bytes are used. Its lines lie in four rows, `stride` apart, and take one instruction each.
 */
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
