/* A whole runtime for `--backend command`: runner MODEL INPUTS OUTPUTS.
 *
 * It runs ONNX models of MatMul, Add and Relu on float32. It reads the graph from the file that it
 * is given, which lets twinfer hand it parts of a model. Build it with -DFAULTY for a planted fault.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TENSORS = 4096, VECTOR = 8, FLOAT = 1 };

/* The numbers of the fields in onnx.proto. */
enum { MODEL_GRAPH = 7, GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_KIND = 4 };
enum { TENSOR_DIMS = 1, TENSOR_TYPE = 2, TENSOR_NAME = 8, TENSOR_RAW_DATA = 9 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_SHAPE = 2, SHAPE_DIM = 1, DIM_VALUE = 1 };

/* A field of a protobuf message: some bytes, or a number in `size` alone. */
typedef struct { const unsigned char *bytes; size_t size; } Field;

/* Every tensor counts as a matrix, whose columns are its last axis. */
typedef struct { Field name; size_t rank, size, columns; float *data; } Tensor;

static Tensor tensors[MOST_TENSORS];
static int tensor_count;

static void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "runner: %s\n", complaint);
    exit(1);
}

/* This status tells twinfer that the model is refused, and that nothing went wrong. */
static void support(int holds, const char *limit) {
    if (holds) return;
    fprintf(stderr, "runner: %s\n", limit);
    exit(77);
}

static uint64_t varint(const unsigned char **at, const unsigned char *end) {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
        require(*at < end && shift < 64, "the model is damaged");
        value |= (uint64_t)(**at & 127) << shift;
        if (*(*at)++ < 128) return value;
    }
}

/* The `index`th field with this `number`. Its `bytes` are NULL if there is none. */
static Field field(Field message, int number, int index) {
    const unsigned char *at = message.bytes, *end = at ? at + message.size : NULL;
    while (at != end) {
        uint64_t key = varint(&at, end), wire = key & 7;
        size_t size = wire == 1 ? 8 : wire == 5 ? 4 : varint(&at, end);
        require(wire == 0 || size <= (size_t)(end - at), "the model is damaged");
        if (key >> 3 == (uint64_t)number && index-- == 0) return (Field){at, size};
        if (wire) at += size;
    }
    return (Field){NULL, 0};
}

#define EACH(item, message, number) \
    for (struct { int at; Field is; } item = {0}; (item.is = field(message, number, item.at)).bytes; item.at++)

static int says(Field text, const void *word, size_t length) {
    return text.size == length && !memcmp(text.bytes, word, length);
}

static Tensor *named(Field name) {
    for (int i = 0; i < tensor_count; i++)
        if (says(name, tensors[i].name.bytes, tensors[i].name.size)) return &tensors[i];
    require(0, "a tensor is missing");
    return NULL;
}

static Tensor *create(Field name, size_t rank, size_t size, size_t columns) {
    support(tensor_count < MOST_TENSORS && size, "there are too many tensors, or an empty one");
    tensors[tensor_count] = (Tensor){name, rank, size, columns, calloc(size, sizeof(float))};
    require(tensors[tensor_count].data != NULL, "out of memory");
    return &tensors[tensor_count++];
}

static Field read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && !fseek(file, 0, SEEK_END), "cannot open a file");
    size_t size = ftell(file);
    unsigned char *bytes = malloc(size + 1);
    rewind(file);
    require(bytes && fread(bytes, 1, size, file) == size, "cannot read a file");
    fclose(file);
    return (Field){bytes, size};
}

static void fill(Tensor *tensor, Field content) {
    support(content.size == tensor->size * sizeof(float), "a tensor is not raw float32");
    memcpy(tensor->data, content.bytes, content.size);
}

static void matmul(const Tensor *a, const Tensor *b, Field name) {
    size_t terms = a->columns, rows = a->size / terms, columns = b->columns;
    support(b->rank == 2, "MatMul takes only a matrix on its right");
    Tensor *y = create(name, a->rank, rows * columns, columns);
    for (size_t i = 0; i < y->size; i++) {
        size_t row = i / columns, column = i % columns, count = terms;
#ifdef FAULTY /* The columns after the last whole vector lose their last term. */
        if (column >= columns / VECTOR * VECTOR) count--;
#endif
        for (size_t term = 0; term < count; term++)
            y->data[i] += a->data[row * terms + term] * b->data[term * columns + column];
    }
}

static void run(Field node) {
    Field kind = field(node, NODE_KIND, 0), name = field(node, NODE_OUTPUT, 0);
    const Tensor *a = named(field(node, NODE_INPUT, 0));
    if (says(kind, "MatMul", 6)) {
        matmul(a, named(field(node, NODE_INPUT, 1)), name);
    } else if (says(kind, "Add", 3)) {
        const Tensor *b = named(field(node, NODE_INPUT, 1));
        support(b->rank <= a->rank && b->columns == a->columns && b->size == b->columns,
                "Add takes only a row on its right");
        Tensor *y = create(name, a->rank, a->size, a->columns);
        for (size_t i = 0; i < y->size; i++) y->data[i] = a->data[i] + b->data[i % b->size];
    } else {
        support(says(kind, "Relu", 4), "the model has an operator other than MatMul, Add and Relu");
        Tensor *y = create(name, a->rank, a->size, a->columns);
        for (size_t i = 0; i < y->size; i++) y->data[i] = a->data[i] < 0 ? 0 : a->data[i];
    }
}

int main(int argc, char **argv) {
    char path[4096];
    require(argc == 4, "usage: runner MODEL INPUTS OUTPUTS");
    Field graph = field(read_file(argv[1]), MODEL_GRAPH, 0);
    EACH(weights, graph, GRAPH_INITIALIZER) {
        size_t rank = 0, size = 1, columns = 1;
        support(field(weights.is, TENSOR_TYPE, 0).size == FLOAT, "a constant is not float32");
        EACH(extent, weights.is, TENSOR_DIMS) rank++, size *= columns = extent.is.size;
        Tensor *tensor = create(field(weights.is, TENSOR_NAME, 0), rank, size, columns);
        fill(tensor, field(weights.is, TENSOR_RAW_DATA, 0));
    }
    EACH(input, graph, GRAPH_INPUT) {
        size_t rank = 0, size = 1, columns = 1;
        Field shape = field(field(field(input.is, VALUE_TYPE, 0), TYPE_TENSOR, 0), TYPE_SHAPE, 0);
        EACH(extent, shape, SHAPE_DIM) rank++, size *= columns = field(extent.is, DIM_VALUE, 0).size;
        snprintf(path, sizeof path, "%s/%d.bin", argv[2], input.at);
        fill(create(field(input.is, VALUE_NAME, 0), rank, size, columns), read_file(path));
    }
    EACH(node, graph, GRAPH_NODE) run(node.is);
    EACH(output, graph, GRAPH_OUTPUT) {
        const Tensor *y = named(field(output.is, VALUE_NAME, 0));
        snprintf(path, sizeof path, "%s/%d.bin", argv[3], output.at);
        FILE *file = fopen(path, "wb");
        require(file && fwrite(y->data, sizeof(float), y->size, file) == y->size && !fclose(file),
                "cannot write an output");
    }
    return 0;
}
