/* Compute what steps ask for: expressions, whether two arrays overlap, and rounded scalars. */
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
    case BIT_OR: return a | b;
    case LT: return a < b;
    case LE: return a <= b;
    case GT: return a > b;
    case GE: return a >= b;
    case EQ: return a == b;
    default: return a != b;
  }
}

static int64_t value(call *c, int e) {
  const node *n = &NODES[e];
  const int place = e % REMEMBERED;
  if (n->op == CONSTANT) return n->a;
  if (n->op == SLOT) return c->slots[n->a];
  if (c->remembered[place].node == e && c->remembered[place].assignments == c->assignments) return c->remembered[place].result;
  int64_t result = value(c, (int)n->a);
  switch (n->op) {
    case LOAD: /* from an array of strides or of pointers, on the host */
      if (result) memcpy(&result, (const char *)(intptr_t)result + 8 * value(c, n->b), 8);
      break;
    case AND: result = result ? value(c, n->b) : result; break;
    case OR: result = result ? result : value(c, n->b); break;
    case NOT: result = !result; break;
    case WHERE: result = value(c, result ? n->b : n->c); break;
    default: result = apply(c, n->op, result, value(c, n->b));
  }
  c->remembered[place].node = e;
  c->remembered[place].assignments = c->assignments;
  return c->remembered[place].result = result;
}

static void assign(call *c, int slot, int64_t number) {
  c->slots[slot] = number;
  ++c->assignments;
}

static const int *read_layout(call *c, const int *code, layout *l) {
  l->address = value(c, *code++);
  l->itemsize = *code++;
  l->rank = *code++;
  for (int axis = 0; axis < l->rank; ++axis) {
    l->shape[axis] = value(c, *code++);
    l->strides[axis] = value(c, *code++);
  }
  return code;
}

typedef struct { int64_t stride, most; } term;

/* Whether some number of steps along each term, longest stride first, adds up to `target`. Too long a search says yes. */
static int reaches(const term *t, int count, int64_t target, int *work) {
  int64_t rest = 0, divisor = count ? t->stride : 1;
  if (!count) return !target;
  for (int i = 1; i < count; ++i) {
    rest += t[i].stride * t[i].most;
    for (int64_t other = t[i].stride, remainder; other; divisor = other, other = remainder) remainder = divisor % other;
  }
  if (target % divisor) return 0;
  for (int64_t n = target / t->stride < t->most ? target / t->stride : t->most; n >= 0 && target - n * t->stride <= rest; --n) {
    if (--*work < 0 || reaches(t + 1, count - 1, target - n * t->stride, work)) return 1;
  }
  return 0;
}

/* Two arrays share a byte if steps up from the first's start and down from the second's end meet. No stride is negative. */
static int share_memory(const layout *a, const layout *b) {
  term terms[2 * MAX_RANK + 2];
  int count = 0, work = 100000;
  int64_t target = b->address - a->address;
  for (int side = 0; side < 2; ++side) {
    const layout *l = side ? b : a;
    for (int axis = -1; axis < l->rank; ++axis) { /* the bytes of an element, and then each axis */
      const term next = {axis < 0 ? 1 : l->strides[axis], (axis < 0 ? l->itemsize : l->shape[axis]) - 1};
      int place = 0;
      if (!next.stride || !next.most) continue;
      target += side * next.stride * next.most;
      while (place < count && terms[place].stride > next.stride) ++place;
      if (place < count && terms[place].stride == next.stride) {
        terms[place].most += next.most;
      } else {
        memmove(terms + place + 1, terms + place, (size_t)(count++ - place) * sizeof *terms);
        terms[place] = next;
      }
    }
  }
  return target >= 0 && reaches(terms, count, target, &work);
}

/* Round to nearest even in a float format narrower than a double, and give its bits too. */
static double narrow(double x, const format *f, uint64_t *bits) {
  const uint64_t sign = (uint64_t)1 << (8 * f->size - 1), one = (uint64_t)1 << f->mantissa_bits;
  double magnitude = signbit(x) ? -x : x, step = f->tiny;
  *bits = signbit(x) ? sign : 0;
  if (isnan(x) || (isinf(x) && f->size > 1)) {
    const uint64_t quiet = f->size == 1 && f->mantissa_bits == 3 ? one - 1 : one / 2; /* e4m3 has only one NaN */
    *bits |= (sign - one) | (isnan(x) ? quiet : 0);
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
static int pack_scalar(const call *c, const scalar *s, unsigned char *packed) {
  const void *passed = (const void *)(intptr_t)c->slots[s->slot];
  const format *f = &FORMATS[s->dtype];
  if (!passed) return OPSPEC_BAD_POINTER;
  for (int i = 0; i < s->count; ++i) {
    uint64_t bits;
    const double given = s->passed_as == OPSPEC_F32   ? (double)((const float *)passed)[i]
                         : s->passed_as == OPSPEC_F64 ? ((const double *)passed)[i]
                         : s->passed_as == OPSPEC_I64 ? (double)((const int64_t *)passed)[i]
                                                      : (double)((const uint64_t *)passed)[i];
    const double x = rounded(rounded(given, &FORMATS[s->through], &bits), f, &bits);
    if (isfinite(given) && (given < -s->largest || given > s->largest)) return OPSPEC_BAD_SCALAR;
    if (s->has_limits && !(x >= s->low && x <= s->high)) return OPSPEC_BAD_SCALAR;
    if (!f->is_float && (s->passed_as == OPSPEC_I64 || s->passed_as == OPSPEC_U64)) {
      bits = ((const uint64_t *)passed)[i];
    } else if (!f->is_float) {
      if (!fits(x) || x != (double)(int64_t)x) return OPSPEC_BAD_SCALAR;
      bits = (uint64_t)(int64_t)x;
    }
    memcpy(packed + i * f->size, &bits, (size_t)f->size);
  }
  return OPSPEC_OK;
}
