/* A small device: its memory, the states of a tensor, and three float32 kernels. */
#include <stdlib.h>
#include <string.h>

enum { VECTOR = 8, ALIGNMENT = 64, POISON = 0xFF };

typedef struct {
    unsigned char *bytes;
    int is_owner, maps;
} Buffer;

/* Adopts the caller's bytes, or else allocates some. Gives NULL if there is no memory. */
Buffer *buffer_create(unsigned char *adopted, size_t size) {
    size_t room = (size / ALIGNMENT + 2) * ALIGNMENT;
    Buffer *buffer = malloc(sizeof *buffer);
    unsigned char *bytes = adopted ? adopted : aligned_alloc(ALIGNMENT, room);
    if (!buffer || !bytes) {
        free(buffer);
        if (!adopted) free(bytes);
        return NULL;
    }
    if (!adopted) memset(bytes, POISON, room);
    *buffer = (Buffer){bytes, !adopted, 0};
    return buffer;
}

void buffer_destroy(Buffer *buffer) {
    if (buffer->is_owner) free(buffer->bytes);
    free(buffer);
}

unsigned char *buffer_address(Buffer *buffer) { return buffer->bytes; }
void buffer_map(Buffer *buffer) { buffer->maps++; }
void buffer_unmap(Buffer *buffer) { buffer->maps--; }
int buffer_is_mapped(Buffer *buffer) { return buffer->maps > 0; }

/* In the order of twinfer.State. */
enum { ILLEGAL, CREATED, MANAGED, ALLOCATED, IMPORTED, MAP_PENDING, MAPPED, FREED };

/* The state after a call. An unmap goes back to `resting`, the state before the map. */
int state_after(const char *call, int state, int resting) {
    int is_empty = state == CREATED || state == FREED;
    int has_bytes = state == ALLOCATED || state == IMPORTED;
    int is_mapped = state == MAP_PENDING || state == MAPPED;
    if (!strcmp(call, "manage") && is_empty) return MANAGED;
    if (!strcmp(call, "allocate") && (is_empty || state == MANAGED)) return ALLOCATED;
    if (!strcmp(call, "import_memory") && (is_empty || state == IMPORTED)) return IMPORTED;
    if (!strcmp(call, "unimport") && state == IMPORTED) return CREATED;
    if (!strcmp(call, "free") && (has_bytes || state == FREED)) return FREED;
    if (!strcmp(call, "map") && has_bytes) return MAPPED;
    if (!strcmp(call, "start_map") && has_bytes) return MAP_PENDING;
    if (!strcmp(call, "wait") && is_mapped) return MAPPED;
    if (!strcmp(call, "unmap") && is_mapped) return resting;
    if (!strcmp(call, "kernel") && has_bytes) return state;
    return ILLEGAL;
}

void matmul(const float *a, const float *b, float *y, size_t rows, size_t terms, size_t columns) {
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++) {
            float sum = 0;
            for (size_t term = 0; term < terms; term++)
                sum += a[row * terms + term] * b[term * columns + column];
            y[row * columns + column] = sum;
        }
}

/* `b` repeats with the period `width`. */
void add(const float *a, const float *b, float *y, size_t count, size_t width) {
    for (size_t i = 0; i < count; i++) y[i] = a[i] + b[i % width];
}

void clamp(const float *x, float *y, size_t count, float low, float high) {
    for (size_t i = 0; i < count; i++) {
        float raised = x[i] < low ? low : x[i];
        y[i] = raised > high ? high : raised;
    }
}

/* A planted fault: the last store is a whole vector, however few elements are left. */
void clamp_in_whole_vectors(const float *x, float *y, size_t count, float low, float high) {
    clamp(x, y, count, low, high);
    for (size_t i = count; i % VECTOR; i++) y[i] = 0;
}
