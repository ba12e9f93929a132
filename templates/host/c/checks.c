/* Evaluate a declaration's expressions, and check a call against them. */
static void forget_results(call *c) { memset(c->remembered, 0xFF, sizeof c->remembered); }

static int64_t undefined(call *c) { return c->is_undefined = 1; }
static int fits(double x) { return x > -9e18 && x < 9e18; }
static int64_t times(call *c, int64_t a, int64_t b) { return fits((double)a * (double)b) ? a * b : undefined(c); }
static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

static int64_t apply(call *c, int op, int64_t a, int64_t b) {
  switch (op) {
    case ADD: return fits((double)a + (double)b) ? a + b : undefined(c);
    case SUB: return fits((double)a - (double)b) ? a - b : undefined(c);
    case MUL: return times(c, a, b);
    case DIV: return b ? floor_div(a, b) : undefined(c);
    case MOD: return b ? a - b * floor_div(a, b) : undefined(c);
    case CEIL_DIV: return b ? -floor_div(-a, b) : undefined(c);
    case LEAST: return a < b ? a : b;
    case MOST: return a > b ? a : b;
    case LT: return a < b;
    case LE: return a <= b;
    case GT: return a > b;
    case GE: return a >= b;
    case EQ: return a == b;
    default: return a != b;
  }
}

static int is_dtype(int64_t code) { return code > 0 && code < (int64_t)(sizeof FORMATS / sizeof *FORMATS); }

static int64_t value(call *c, expr e) {
  const node *n = &NODES[e];
  if (n->op == CONSTANT) return n->a;
  if (n->op == SLOT) return c->slots[n->a];
  if (c->remembered[e % REMEMBERED] == e) return c->results[e % REMEMBERED];
  int64_t result = value(c, (expr)n->a);
  switch (n->op) {
    case SIZE_OF: result = is_dtype(result) ? FORMATS[result].size : 1; break;
    case AND: result = result ? value(c, n->b) : result; break;
    case OR: result = result ? result : value(c, n->b); break;
    case NOT: result = !result; break;
    case WHERE: result = value(c, result ? n->b : n->c); break;
    default: result = apply(c, n->op, result, value(c, n->b));
  }
  c->remembered[e % REMEMBERED] = e;
  return c->results[e % REMEMBERED] = result;
}

static uintptr_t item_address(const call *c, const array *a, int64_t index) {
  const void *pointer = c->pointers[a->pointer];
  return (uintptr_t)(a->is_list && pointer ? ((const void *const *)pointer)[index] : pointer);
}

static int64_t item_count(const call *c, const array *a) { return a->is_list ? c->slots[c->op->list_slot] : 1; }

/* Whether each axis steps over all that the axes with smaller strides cover, so that no two elements share memory. */
static int is_distinct(call *c, const array *a, const int64_t *strides) {
  for (int axis = 0; axis < a->rank; ++axis) {
    int64_t covered = 1;
    for (int other = 0; other < a->rank; ++other) {
      if (other == axis || strides[other] > strides[axis]) continue;
      covered = apply(c, ADD, covered, times(c, value(c, a->shape[other]) - 1, strides[other]));
    }
    if (value(c, a->shape[axis]) > 1 && strides[axis] < covered) return 0;
  }
  return 1;
}

/* Fill in an array's slots: its strides, and the low bits that its address and strides have between them. */
static int read_array(call *c, int index, int needs_memory) {
  const array *a = &c->op->arrays[index];
  const int64_t *given = a->strides_pointer == NONE ? NULL : c->pointers[a->strides_pointer];
  const int64_t dtype = value(c, a->dtype);
  if (!value(c, a->present)) return OPSPEC_OK;
  if (!is_dtype(dtype)) return OPSPEC_NOT_BUILT;
  const int64_t size = FORMATS[dtype].size;
  int64_t count = 1, dense = 1, strides[MAX_RANK] = {0};
  int is_dense = 1;
  uint64_t bits = 0;
  for (int axis = a->is_list; axis < a->rank; ++axis) {
    if (value(c, a->shape[axis]) < 0) return OPSPEC_BAD_SIZE;
    count = times(c, count, value(c, a->shape[axis]));
  }
  for (int axis = a->rank - 1; axis >= 0 && count; --axis) {
    const int64_t length = value(c, a->shape[axis]), is_inner = axis == a->rank - 1;
    const int64_t stride = length < 2 ? 0 : given && !is_inner ? given[axis] : dense;
    strides[axis] = stride;
    is_dense &= length < 2 || stride == dense;
    if (axis < a->stride_count) {
      if (stride < 0) return OPSPEC_BAD_POINTER;
      c->slots[a->first_stride_slot + axis] = stride;
      bits |= is_inner ? 0 : (uint64_t)times(c, stride, size);
    }
    dense = times(c, dense, length);
  }
  if (!is_dense && a->is_written && !is_distinct(c, a, strides)) return OPSPEC_BAD_POINTER;
  for (int64_t item = 0; item < item_count(c, a); ++item) {
    const uintptr_t address = item_address(c, a, item);
    if (address % (uint64_t)size || (!address && count && needs_memory)) return OPSPEC_BAD_POINTER;
    bits |= address;
  }
  c->slots[a->address_slot] = (int64_t)(bits % 256);
  c->addresses[index] = (uintptr_t)c->pointers[a->pointer];
  c->dense_bytes[index] = is_dense ? (uint64_t)times(c, count, size) : 0;
  return OPSPEC_OK;
}

/* Whether these bytes are also those of a dense array other than `except`. Strided arrays may interleave. */
static int overlaps(const call *c, uintptr_t start, uint64_t bytes, int except) {
  for (int i = 0; i < c->op->array_count && bytes; ++i) {
    for (int64_t item = 0; i != except && c->dense_bytes[i] && item < item_count(c, &c->op->arrays[i]); ++item) {
      const uintptr_t other = item_address(c, &c->op->arrays[i], item);
      if (start < other + c->dense_bytes[i] && other < start + bytes) return 1;
    }
  }
  return 0;
}

/* Round to nearest even in a float format narrower than a double, and give its bits too. */
static double narrow(double x, const format *f, uint64_t *bits) {
  const uint64_t sign = (uint64_t)1 << (8 * f->size - 1), one = (uint64_t)1 << f->mantissa_bits;
  double magnitude = signbit(x) ? -x : x, step = f->tiny;
  *bits = signbit(x) ? sign : 0;
  if (isnan(x) || (isinf(x) && f->size > 1)) {
    *bits |= isnan(x) ? sign - 1 : sign - one;
    return x;
  }
  if (isinf(x)) magnitude = f->max; /* 8-bit floats saturate */
  for (; magnitude >= 2 * (double)one * step; step *= 2) *bits += one;
  uint64_t steps = (uint64_t)(magnitude / step);
  const double rest = magnitude / step - (double)steps;
  steps += rest > 0.5 || (rest == 0.5 && steps % 2);
  *bits += steps;
  return (signbit(x) ? -step : step) * (double)steps;
}

static double rounded(double x, const format *f, uint64_t *bits) {
  memcpy(bits, &x, sizeof x);
  return f->is_float && f->size < 8 ? narrow(x, f, bits) : x;
}

/* Check a scalar or a tuple, and write it as the kernel takes it. */
static int pack_scalar(call *c, const scalar *s, unsigned char *packed) {
  const void *passed = c->pointers[s->pointer];
  if (!is_dtype(value(c, s->dtype))) return OPSPEC_NOT_BUILT;
  const format *f = &FORMATS[value(c, s->dtype)];
  memset(packed, 0, (size_t)(s->count * f->size));
  if (!passed) return s->is_optional ? OPSPEC_OK : OPSPEC_BAD_POINTER;
  for (int i = 0; i < s->count; ++i) {
    uint64_t bits, unused;
    const double given = s->passed_as == OPSPEC_F32   ? (double)((const float *)passed)[i]
                         : s->passed_as == OPSPEC_F64 ? ((const double *)passed)[i]
                         : s->passed_as == OPSPEC_I64 ? (double)((const int64_t *)passed)[i]
                                                      : (double)((const uint64_t *)passed)[i];
    const double x = rounded(given, f, &bits);
    if (f->is_float ? isfinite(x) && (x < f->min || x > f->max) : !(x >= f->min && x <= f->max)) return OPSPEC_BAD_SCALAR;
    if (s->passed_as == OPSPEC_I64 || s->passed_as == OPSPEC_U64) {
      bits = ((const uint64_t *)passed)[i];
    } else if (!f->is_float) {
      if (!fits(x) || x != (double)(int64_t)x) return OPSPEC_BAD_SCALAR;
      bits = (uint64_t)(int64_t)x;
    }
    if (s->has_min && !(x >= rounded(s->min, f, &unused))) return OPSPEC_BAD_SCALAR;
    if (s->has_max && !(x <= rounded(s->max, f, &unused))) return OPSPEC_BAD_SCALAR;
    if (s->has_above && !(x > rounded(s->above, f, &unused))) return OPSPEC_BAD_SCALAR;
    memcpy(packed + i * f->size, &bits, (size_t)f->size);
  }
  return OPSPEC_OK;
}

/* Everything that needs no driver. */
static int check_call(call *c, const operation *op, const int64_t *numbers, const void *const *pointers, int runs) {
  unsigned char packed[64 * 8];
  memset(c, 0, offsetof(call, remembered));
  c->op = op;
  c->pointers = pointers;
  memcpy(c->slots + FIRST_ARGUMENT_SLOT, numbers, (size_t)op->number_count * sizeof *numbers);
  forget_results(c);
  for (int i = 0; i < op->default_count; ++i) c->slots[op->defaults[i].slot] = value(c, op->defaults[i].value);
  forget_results(c);
  if (!value(c, op->is_valid)) return OPSPEC_BAD_SIZE;
  for (int i = 0; i < op->array_count; ++i) TRY(read_array(c, i, runs));
  if (c->is_undefined) return OPSPEC_BAD_SIZE;
  for (int i = 0; i < op->scalar_count; ++i) TRY(pack_scalar(c, &op->scalars[i], packed));
  for (int i = 0; i < op->array_count && runs; ++i) {
    if (op->arrays[i].is_written && overlaps(c, c->addresses[i], c->dense_bytes[i], i)) return OPSPEC_OVERLAP;
  }
  return OPSPEC_OK;
}
