/* How a call program is stored. It works on integers in slots, the first of which hold the function's arguments.
 * An expression is an index into NODES. CODE holds sections of steps: each step is its kind and then its operands. */
enum { CONSTANT, SLOT, LOAD, ADD, SUB, MUL, DIV, MOD, CEIL_DIV, LEAST, MOST, BIT_OR, LT, LE, GT, GE, EQ, NE, AND, OR, NOT, WHERE };
enum { END, LET, REQUIRE, APART, SCALAR, REPEAT, UNLESS_MEASURING, FIND_DEVICE, SELECT, RESIDENT, RESERVE };
enum { REHEARSE_AND_RUN = RESERVE + 1, FILL, LAUNCH, PARAMETER, INTEGER, REAL, ITEMS, MAP };
enum { SM_COUNT_SLOT, ARCH_SLOT, FIRST_ARGUMENT_SLOT };
enum { MEASURED = -1, MAP_BYTES = 128, SCRATCH_ALIGNMENT = 256, REMEMBERED = 256 };

typedef struct { int op; int64_t a; int b, c; } node;
typedef struct { int size, is_float, mantissa_bits; double tiny, min, max; } format;
typedef struct { int slot, passed_as, through, dtype, count; double largest; int has_limits; double low, high; } scalar;
typedef struct { int64_t address, itemsize, shape[MAX_RANK], strides[MAX_RANK]; int rank; } layout; /* strides in bytes */

typedef struct {
  const uint64_t *cubin;
  const char *symbol;
  int shared_limit; /* the dynamic shared memory that it can have */
} image;

typedef struct {
  int is_measuring, is_rehearsal, device;
  int is_undefined; /* an expression overflowed, or divided by zero */
  void *scratch, *stream;
  size_t scratch_bytes;
  int64_t assignments;                                   /* so far: each makes what is remembered stale */
  struct { int64_t assignments, result; int node; } remembered[REMEMBERED]; /* expressions share most of their parts */
  int64_t slots[MAX_SLOTS];
} call;
