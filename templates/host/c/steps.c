/* Take the steps of a call program. Each function reads its step's operands, and moves `code` past them. */
static int pack_map(call *c, const int **code, unsigned char *packed) {
  layout l;
  const int64_t is_used = value(c, (*code)[0]);
  const int swizzle = (*code)[1], *box = read_layout(c, *code + 2, &l);
  *code = box + l.rank;
  return is_used ? encode_map(c, &l, box, swizzle, packed) : OPSPEC_OK;
}

static int pack_field(call *c, const int **code, unsigned char *parameter) {
  const int kind = (*code)[0], *operands = *code + 2;
  unsigned char *packed = parameter + (*code)[1];
  if (kind == MAP) return *code = operands, pack_map(c, code, packed);
  if (kind == SCALAR) return *code = operands + 1, pack_scalar(c, &SCALARS[operands[0]], packed);
  const int64_t number = value(c, operands[1]);
  if (kind == REAL) {
    uint64_t bits;
    rounded((double)number, &FORMATS[operands[0]], &bits);
    memcpy(packed, &bits, (size_t)FORMATS[operands[0]].size);
    return *code = operands + 2, OPSPEC_OK;
  }
  memcpy(packed, &number, kind == INTEGER ? (size_t)operands[0] : 8);
  if (kind == ITEMS) { /* the first's place, a stride of 0, and the pointers */
    const int64_t *items = (const int64_t *)(intptr_t)value(c, operands[0]), count = value(c, operands[2]);
    if (items) memcpy(packed + 16, items + number, 8 * (size_t)count);
  }
  *code = operands + (kind == INTEGER ? 2 : 3);
  return OPSPEC_OK;
}

static int launch(call *c, const int **code) {
  unsigned char room[MAX_PARAMETER_BYTES + MAP_BYTES], *next = room + -(uintptr_t)room % MAP_BYTES;
  void *parameters[MAX_PARAMETERS], *kernel;
  const int *operands = *code;
  const int64_t runs = value(c, operands[0]);
  launch_config config;
  for (int i = 0; i < 7; ++i) config.geometry[i] = (unsigned)value(c, operands[2 + i]);
  configure(&config, operands + 9, operands[12], operands[13], c->stream);
  *code += 14;
  for (int count = 0; *(*code)++ == PARAMETER; ++count) {
    const size_t size = (size_t)*(*code)++;
    parameters[count] = memset(next, 0, size);
    while (**code != PARAMETER && **code != END) TRY(pack_field(c, code, next));
    next += size + -size % MAP_BYTES;
  }
  if (!runs) return OPSPEC_OK;
  TRY(find_kernel(operands[1], c->device, &kernel));
  if (!c->is_rehearsal) CU(launch(&config, kernel, parameters, NULL));
  return OPSPEC_OK;
}

static int ask_resident(call *c, const int *code) {
  launch_config config;
  int count = 0;
  for (int i = 0; i < 7; ++i) config.geometry[i] = (unsigned)value(c, code[3 + i]); /* one cluster, as the grid */
  if (value(c, code[1])) TRY(resident_blocks(c, code[2], &config, &count));
  assign(c, code[0], count);
  return OPSPEC_OK;
}

static int reserve(call *c, int slot, size_t bytes) {
  if (c->is_measuring) return c->scratch_bytes = bytes, MEASURED;
  if (bytes && (!c->scratch || c->scratch_bytes < bytes || (uintptr_t)c->scratch % SCRATCH_ALIGNMENT)) return OPSPEC_BAD_SCRATCH;
  assign(c, slot, bytes ? (intptr_t)c->scratch : 0);
  return OPSPEC_OK;
}

static int take_section(call *c, int offset);

static int take_step(call *c, const int **code) {
  unsigned char unused[64 * 8];
  layout first, second;
  const int kind = *(*code)++, *x = *code;
  switch (kind) {
    case LET: return *code += 2, assign(c, x[0], value(c, x[1])), OPSPEC_OK;
    case REQUIRE: return *code += 2, value(c, x[0]) ? OPSPEC_OK : x[1];
    case APART:
      *code = read_layout(c, read_layout(c, x + 1, &first), &second);
      return value(c, x[0]) && share_memory(&first, &second) ? OPSPEC_OVERLAP : OPSPEC_OK;
    case SCALAR: return *code += 1, pack_scalar(c, &SCALARS[x[0]], unused);
    case REPEAT:
      for (int64_t index = 0, count = value(c, x[1]); index < count; ++index) {
        assign(c, x[0], index);
        TRY(take_section(c, x[2]));
      }
      return *code += 3, OPSPEC_OK;
    case UNLESS_MEASURING: return *code += 1, c->is_measuring ? OPSPEC_OK : take_section(c, x[0]);
    case FIND_DEVICE: return find_device(c);
    case SELECT:
      *code += 1 + 2 * x[0];
      for (const int *branch = x + 1; branch < *code && !c->is_undefined; branch += 2) {
        if (value(c, branch[0])) return take_section(c, branch[1]);
      }
      return OPSPEC_NOT_BUILT;
    case RESIDENT: return *code += 10, ask_resident(c, x);
    case RESERVE: return *code += 2, reserve(c, x[0], (size_t)value(c, x[1]));
    case REHEARSE_AND_RUN: /* so that a kernel which cannot be loaded, or a tensor map that is refused, queues nothing */
      c->is_rehearsal = 1;
      TRY(take_section(c, x[0]));
      c->is_rehearsal = 0;
      return *code += 1, take_section(c, x[0]);
    case FILL:
      *code += 5;
      if (!value(c, x[0]) || c->is_rehearsal) return OPSPEC_OK;
      return fill((uint64_t)value(c, x[1]), (size_t)value(c, x[2]), x[3], (uint64_t)value(c, x[4]), c->stream);
    default: return launch(c, code);
  }
}

static int take_section(call *c, int offset) {
  for (const int *code = CODE + offset; *code != END;) {
    const int status = take_step(c, &code);
    if (c->is_undefined) return OPSPEC_BAD_SIZE;
    if (status) return status;
  }
  return OPSPEC_OK;
}

/* Run a function, or only measure its scratch if there is a place for that. */
static int run(int start, const int64_t *arguments, size_t count, void *scratch, size_t room, void *stream, size_t *measured) {
  call c;
  memset(&c, 0, offsetof(call, slots));
  memcpy(c.slots + FIRST_ARGUMENT_SLOT, arguments, count * sizeof *arguments);
  c.is_measuring = !!measured, c.scratch = scratch, c.scratch_bytes = room, c.stream = stream, c.assignments = 1;
  const int status = take_section(&c, start);
  if (status != MEASURED) return status;
  *measured = c.scratch_bytes;
  return OPSPEC_OK;
}
