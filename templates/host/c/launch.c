/* Choose a plan and queue it. A rehearsal comes first, so that a call which is refused has queued nothing. */
typedef struct { int device, is_rehearsal, launched; void *stream; } pass;

static int choose_plan(call *c, int *device, const plan **chosen) {
  TRY(find_device(c, device));
  for (int i = 0; i < c->op->candidate_count; ++i) {
    const int64_t holds = value(c, c->op->candidates[i].condition);
    if (c->is_undefined) return OPSPEC_BAD_SIZE;
    if (holds) {
      *chosen = &c->op->plans[c->op->candidates[i].plan];
      return OPSPEC_OK;
    }
  }
  return OPSPEC_NOT_BUILT;
}

static int64_t region_count(call *c, const region *r) { return apply(c, MOST, 0, value(c, r->count)); }

/* Give each part of the scratch its address, and return the bytes of all. */
static size_t lay_out_scratch(call *c, const plan *p, uintptr_t start) {
  int64_t offset = 0;
  for (const region *r = p->regions; r < p->regions + p->region_count; ++r) {
    if (r->array < c->op->array_count) continue;
    const int64_t units = apply(c, CEIL_DIV, times(c, region_count(c, r), r->size), SCRATCH_ALIGNMENT);
    c->addresses[r->array] = start + (uintptr_t)offset;
    offset = apply(c, ADD, offset, units * SCRATCH_ALIGNMENT);
  }
  return (size_t)offset;
}

static int pack_map(call *c, const tensor_map *map, uintptr_t address, unsigned char *packed) {
  enum { NO_INTERLEAVE = 0, PROMOTE_128_BYTES = 2, ZERO_FILL = 0 };
  static const uint32_t steps[5] = {1, 1, 1, 1, 1};
  uint64_t shape[5] = {0}, strides[5] = {0};
  memset(packed, 0, MAP_BYTES);
  for (int axis = 0; axis < map->rank; ++axis) {
    shape[axis] = (uint64_t)value(c, map->shape[axis]);
    if (!address || !shape[axis]) return OPSPEC_OK; /* the kernel has nothing to copy */
    if (axis && shape[axis] > 1) strides[axis - 1] = (uint64_t)value(c, map->strides[axis - 1]);
  }
  const int type = map->size / 2, swizzle = map->swizzle == 128 ? 3 : map->swizzle / 32; /* as the driver numbers them */
  CU(encode_map(packed, type, (uint32_t)map->rank, (void *)address, shape, strides, map->box, steps, NO_INTERLEAVE,
                swizzle, PROMOTE_128_BYTES, ZERO_FILL));
  return OPSPEC_OK;
}

/* Write one parameter, and say how many bytes it may take. A launch has the items of the list from `first` on. */
static int pack(call *c, const parameter *p, int64_t first, int64_t items, unsigned char *packed, size_t *bytes) {
  uint64_t words[2] = {0, 0};
  *bytes = sizeof words;
  switch (p->kind) {
    case POINTER: words[0] = c->addresses[p->index]; break;
    case SIZE: words[0] = (uint64_t)value(c, p->index); break;
    case SEED: words[0] = *(const uint64_t *)c->pointers[p->index]; break;
    case SCALAR:
      *bytes = 8 * (size_t)c->op->scalars[p->index].count;
      return pack_scalar(c, &c->op->scalars[p->index], packed);
    case MAP:
      *bytes = MAP_BYTES;
      return pack_map(c, p->map, c->addresses[p->index], packed);
    default:
      words[0] = (uint64_t)first;
      *bytes += 8 * LIST_CAPACITY;
      for (int64_t i = 0; i < LIST_CAPACITY; ++i) {
        const uint64_t address = i < items ? item_address(c, &c->op->arrays[p->index], first + i) : 0;
        memcpy(packed + sizeof words + 8 * i, &address, 8);
      }
  }
  memcpy(packed, words, sizeof words);
  return OPSPEC_OK;
}

/* In a grid, the list's length is the number of items in this launch. */
static void measure_grid(call *c, const launch *l, int64_t items, int64_t *grid) {
  const int slot = c->op->list_slot;
  const int64_t length = slot == NONE ? items : c->slots[slot];
  if (length != items) {
    c->slots[slot] = items;
    forget_results(c);
  }
  for (int axis = 0; axis < 3; ++axis) grid[axis] = value(c, l->grid[axis]);
  if (length != items) {
    c->slots[slot] = length;
    forget_results(c);
  }
}

static int launch_once(call *c, const launch *l, int64_t first, int64_t items, pass *p) {
  static const int64_t most_blocks[3] = {2147483647, 65535, 65535}, most_threads[3] = {1024, 1024, 64};
  unsigned char room[MAX_PARAMETER_BYTES + MAP_BYTES], *next = room + -(uintptr_t)room % MAP_BYTES;
  void *parameters[MAX_PARAMETERS], *kernel;
  int64_t grid[3], block[3];
  measure_grid(c, l, items, grid);
  if (grid[0] < 1 || grid[1] < 1 || grid[2] < 1) return OPSPEC_OK;
  for (int axis = 0; axis < 3; ++axis) {
    block[axis] = value(c, l->block[axis]);
    if (grid[axis] > most_blocks[axis] || block[axis] < 1 || block[axis] > most_threads[axis]) return OPSPEC_TOO_LARGE;
  }
  const int64_t shared = value(c, l->shared);
  if (block[0] * block[1] * block[2] > 1024 || shared < 0 || shared > IMAGES[l->image].shared_limit) return OPSPEC_TOO_LARGE;
  for (int i = 0; i < l->parameter_count; ++i) {
    size_t bytes;
    TRY(pack(c, &l->parameters[i], first, items, parameters[i] = next, &bytes));
    next += bytes + -bytes % MAP_BYTES;
  }
  TRY(find_kernel(l->image, p->device, &kernel));
  p->launched = 1;
  if (p->is_rehearsal) return OPSPEC_OK;
  CU(launch(kernel, (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2], (unsigned)block[0], (unsigned)block[1],
            (unsigned)block[2], (unsigned)shared, p->stream, parameters, NULL));
  return OPSPEC_OK;
}

static int launch_all(call *c, const plan *chosen, pass *p) {
  const int64_t length = c->op->list_slot == NONE ? 0 : c->slots[c->op->list_slot];
  for (const launch *l = chosen->launches; l < chosen->launches + chosen->launch_count; ++l) {
    for (int64_t first = 0; !first || first < length; first += LIST_CAPACITY) {
      TRY(launch_once(c, l, first, apply(c, LEAST, LIST_CAPACITY, length - first), p));
    }
  }
  return c->is_undefined ? OPSPEC_BAD_SIZE : OPSPEC_OK;
}

static int measure_scratch(const operation *op, const int64_t *numbers, const void *const *pointers, size_t *bytes) {
  call c;
  const plan *chosen;
  int device;
  if (!bytes) return OPSPEC_BAD_POINTER;
  TRY(check_call(&c, op, numbers, pointers, 0));
  TRY(choose_plan(&c, &device, &chosen));
  *bytes = lay_out_scratch(&c, chosen, 0);
  return c.is_undefined ? OPSPEC_BAD_SIZE : OPSPEC_OK;
}

static int run(const operation *op, const int64_t *numbers, const void *const *pointers, void *scratch, size_t room,
               void *stream) {
  call c;
  const plan *chosen;
  pass p = {0, 1, 0, stream};
  TRY(check_call(&c, op, numbers, pointers, 1));
  TRY(choose_plan(&c, &p.device, &chosen));
  const size_t needed = lay_out_scratch(&c, chosen, (uintptr_t)scratch);
  if (needed && (!scratch || room < needed || (uintptr_t)scratch % SCRATCH_ALIGNMENT)) return OPSPEC_BAD_SCRATCH;
  if (overlaps(&c, (uintptr_t)scratch, needed, NONE)) return OPSPEC_OVERLAP;
  TRY(launch_all(&c, chosen, &p));
  for (const region *r = chosen->regions; r < chosen->regions + chosen->region_count; ++r) {
    if (r->is_filled || (r->array < op->array_count && !p.launched)) { /* with no launch, outputs are zeros */
      TRY(fill(c.addresses[r->array], (size_t)region_count(&c, r), r->size, r->fill, stream));
    }
  }
  p.is_rehearsal = 0;
  return launch_all(&c, chosen, &p);
}
