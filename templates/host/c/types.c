/* How an op is described. An `expr` is an index into NODES. A call's numbers are in slots, and the pointers that it
 * passed (to arrays, strides and scalars) in a list of their own. */
typedef int expr;

enum { CONSTANT, SLOT, SIZE_OF, ADD, SUB, MUL, DIV, MOD, CEIL_DIV, LEAST, MOST, LT, LE, GT, GE, EQ, NE, AND, OR, NOT, WHERE };
enum { SM_COUNT_SLOT, ARCH_SLOT, FIRST_ARGUMENT_SLOT };
enum { POINTER, LIST, SIZE, SCALAR, SEED, MAP };
enum { NONE = -1, MAP_BYTES = 128, SCRATCH_ALIGNMENT = 256, REMEMBERED = 256 };

typedef struct { int op; int64_t a; expr b, c; } node;
typedef struct { int size, is_float, mantissa_bits; double tiny, min, max; } format;
typedef struct { int slot; expr value; } assignment;

typedef struct {
  int pointer, strides_pointer; /* the second is NONE if it is always dense */
  expr present, dtype;
  int rank;
  const expr *shape;
  int address_slot, first_stride_slot, stride_count, is_written, is_list;
} array;

typedef struct {
  int pointer, passed_as;
  expr dtype;
  int count, is_optional, has_min, has_max, has_above;
  double min, max, above;
} scalar;

/* An output, or a part of the scratch. */
typedef struct { int array; expr count; int size, is_filled; uint64_t fill; } region;
typedef struct { int size, rank, swizzle; expr shape[5], strides[5]; uint32_t box[5]; } tensor_map; /* innermost first */
typedef struct { int kind, index; const tensor_map *map; } parameter;

typedef struct {
  const uint64_t *cubin;
  const char *symbol;
  int shared_limit; /* the dynamic shared memory that it can have */
} image;

typedef struct {
  int image;
  expr grid[3], block[3], shared;
  int parameter_count;
  const parameter *parameters;
} launch;

typedef struct {
  int region_count, launch_count;
  const region *regions;
  const launch *launches;
} plan;

typedef struct { expr condition; int plan; } candidate;

typedef struct {
  int number_count, default_count, array_count, scalar_count, candidate_count;
  int list_slot; /* of the list's length, or NONE */
  expr is_valid;
  const assignment *defaults; /* for the sizes and dtypes that only absent arguments have */
  const array *arrays;
  const scalar *scalars;
  const plan *plans;
  const candidate *candidates;
} operation;

typedef struct {
  const operation *op;
  const void *const *pointers;
  int64_t slots[MAX_SLOTS];
  uintptr_t addresses[MAX_ARRAYS];  /* of the arrays, and then of the parts of the scratch */
  uint64_t dense_bytes[MAX_ARRAYS]; /* of one array, or one item of a list; 0 if it is absent or not dense */
  int is_undefined;                 /* an expression overflowed, or divided by zero */
  expr remembered[REMEMBERED];      /* expressions share most of their parts */
  int64_t results[REMEMBERED];
} call;
