"""The forms of single instructions that are compared with hardware. Each is a kernel with one case for each thread."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from tests.probes.catalogue import Probe
from tests.probes.operands import column, width

BLOCK = 32
CASES = 384
MODES = ("rn", "rz", "rm", "rp")
INTEGERS = ("s16", "u16", "s32", "u32", "s64", "u64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FORMS = {}


@dataclass(frozen=True)
class Form:
    """`text` reads registers a0, a1, ... and writes d0, d1, ... `bound` is (relative, absolute), if inexact."""

    text: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    bound: tuple[float, float] | None = None

    def inputs(self, cases=CASES):
        return np.stack([column(kind, n, len(self.operands), cases) for n, kind in enumerate(self.operands)])

    def probe(self, name, cases=CASES):
        out_bytes = 8 * len(self.results) * cases
        return Probe(name, "", self.inputs(cases), out_bytes, ptx=self.ptx(cases), grid=cases // BLOCK, shared=0)

    def ptx(self, cases=CASES):
        lines = []
        for n, kind in enumerate(self.operands):
            at = f"[inputs+{8 * n * cases}]"
            if kind == "pred":
                lines.append(f".reg .pred a{n}; ld.global.u32 r, {at}; setp.ne.u32 a{n}, r, 0;")
            else:
                lines.append(f".reg .b{width(kind)} a{n}; ld.global.b{width(kind)} a{n}, {at};")
        lines += [
            f".reg .{'pred' if kind == 'pred' else f'b{width(kind)}'} d{n};" for n, kind in enumerate(self.results)
        ]
        lines.append(self.text)
        for n, kind in enumerate(self.results):
            at = f"[outputs+{8 * n * cases}]"
            pred = f"selp.u32 r, 1, 0, d{n}; st.global.u32 {at}, r;"
            lines.append(pred if kind == "pred" else f"st.global.b{width(kind)} {at}, d{n};")
        return f""".version 8.4
.target sm_90
.address_size 64
.visible .entry probe(.param .u64 from, .param .u64 table, .param .u64 to,
.param .align 64 .b8 in_map[128], .param .align 64 .b8 out_map[128]) {{
.reg .b64 inputs, outputs, offset; .reg .b32 r, lane, cell; .shared .align 16 .b8 tile[512];
mov.u32 lane, %tid.x; mov.u32 r, %ctaid.x; mad.lo.u32 r, r, {BLOCK}, lane; mul.wide.u32 offset, r, 8;
ld.param.u64 inputs, [from]; add.u64 inputs, inputs, offset;
ld.param.u64 outputs, [to]; add.u64 outputs, outputs, offset;
mov.u32 cell, tile; mad.lo.u32 cell, lane, 16, cell;
{chr(10).join(lines)}
ret;
}}"""


def custom(name, text, results, operands, bound=None):
    FORMS[name] = Form(text, tuple(results), tuple(operands), bound)


def plain(opcode, result, *operands, bound=None):
    custom(opcode, f"{opcode} d0, {', '.join(f'a{n}' for n in range(len(operands)))};", [result], operands, bound)


def uniform(opcodes, types, count, bound=None):
    for opcode, name in product(opcodes.split(), types):
        plain(f"{opcode}.{name}", name, *[name] * count, bound=bound)


def registers(letter, first, count):
    return "{" + ", ".join(f"{letter}{first + n}" for n in range(count)) + "}"


def _integers():
    uniform("add sub mul.lo mul.hi div rem min max", INTEGERS, 2)
    uniform("mad.lo mad.hi sad", INTEGERS[2:], 3)
    uniform("abs neg", INTEGERS[::2], 1)
    uniform("add.sat sub.sat max.relu", ["s32"], 2)
    uniform("add min max", ["s16x2", "u16x2"], 2)
    uniform("mul24.lo mul24.hi", ["s32", "u32"], 2)
    uniform("mad24.lo mad.hi.sat", ["s32"], 3)
    for name in INTEGERS[:4]:
        wide = f"{name[0]}{2 * int(name[1:])}"
        plain(f"mul.wide.{name}", wide, name, name)
        plain(f"mad.wide.{name}", wide, name, name, wide)
    for opcode in ("dp4a.s32.s32", "dp4a.u32.s32", "dp4a.u32.u32", "dp2a.lo.s32.u32", "dp2a.hi.u32.s32"):
        plain(opcode, "s32", "bits", "bits", "s32")
    for form in ("u32.u32.u32", "u32.u32.u32.add", "s32.s32.s32", "s32.s32.s32.sat", "s32.s32.s32.add"):
        plain(f"vabsdiff4.{form}", "b32", "bits", "bits", "bits")
    for first, second in (("add", "addc"), ("sub", "subc")):
        text = f"{first}.cc.u32 d0, a0, a1; {second}.cc.u32 d1, a2, a3; {second}.u32 d2, 0, 0;"
        custom(second, text, ["u32"] * 3, ["u32"] * 4)
    text = "mad.lo.cc.u64 d0, a0, a1, a2; madc.hi.cc.u64 d1, a0, a1, a3; addc.u64 d2, 0, 0;"
    custom("madc", text, ["u64"] * 3, ["u64"] * 4)


def _bits():
    uniform("and or xor", ["b32"], 2)
    uniform("not cnot brev", ["b32", "b64"], 1)
    for opcode in ("shl.b16", "shl.b32", "shl.b64", *(f"shr.{name}" for name in INTEGERS)):
        plain(opcode, opcode[4:], opcode[4:], "amount")
    for side, mode in product("lr", ("clamp", "wrap")):
        plain(f"shf.{side}.{mode}.b32", "b32", "bits", "bits", "amount")
        plain(f"szext.{mode}.{'s32' if side == 'l' else 'u32'}", "b32", "bits", "amount")
        plain(f"bmsk.{mode}.b32", "b32", "amount", "amount")
    for name in ("b32", "b64"):
        plain(f"popc.{name}", "u32", name)
        plain(f"clz.{name}", "u32", name)
        plain(f"bfi.{name}", name, name, name, "below70", "below70")
    for name in INTEGERS[2:]:
        plain(f"bfind.{name}", "u32", name)
        plain(f"bfind.shiftamt.{name}", "u32", name)
        plain(f"bfe.{name}", name, name, "below70", "below70")
    for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"):
        plain(f"prmt.b32{mode}", "b32", "bits", "bits", "bits")
    custom("prmt.literal", "prmt.b32 d0, a0, a1, 0x5410; prmt.b32 d1, a0, a1, 0xA7D2;", ["b32"] * 2, ["bits"] * 2)
    custom("lop3", "lop3.b32 d0, a0, a1, a2, 0xEA; lop3.b32 d1, a0, a1, a2, 0x1B;", ["b32"] * 2, ["bits"] * 3)
    custom("fns", "sub.s32 r, a2, 6; fns.b32 d0, a0, a1, r;", ["b32"], ["bits", "below32", "below13"])


def _floats():
    for mode in MODES:
        uniform(f"add.{mode} sub.{mode} mul.{mode} div.{mode}", ["f32", "f64"], 2)
        uniform(f"fma.{mode}", ["f32", "f64"], 3)
        uniform(f"sqrt.{mode} rcp.{mode}", ["f32", "f64"], 1)
    uniform(
        "add.rn.ftz mul.rn.ftz add.rn.sat mul.rn.sat div.rn.ftz min.ftz max.NaN min.NaN max.xorsign.abs", ["f32"], 2
    )
    uniform("fma.rn.ftz fma.rn.sat fma.rm.ftz", ["f32"], 3)
    uniform("min max copysign", ["f32", "f64"], 2)
    uniform("abs neg", ["f32", "f64", *HALVES], 1)
    uniform("abs.ftz neg.ftz", ["f32", "f16"], 1)
    uniform("add.rn sub.rn mul.rn min max max.NaN min.xorsign.abs", HALVES, 2)
    uniform("add.rn.ftz mul.rn.ftz add.rn.sat", ["f16"], 2)
    uniform("fma.rn fma.rn.relu", HALVES, 3)
    uniform("ex2.approx ex2.approx.ftz rcp.approx rcp.approx.ftz", ["f32"], 1, (2**-21, 2**-148))
    uniform("rsqrt.approx rsqrt.approx.ftz sqrt.approx sqrt.approx.ftz", ["f32"], 1, (2**-22, 0))
    uniform("lg2.approx lg2.approx.ftz", ["f32"], 1, (2**-22, 2**-22))
    uniform("tanh.approx", ["f32"], 1, (2**-11, 0))
    uniform("div.approx div.approx.ftz div.full div.full.ftz", ["f32"], 2, (2**-22, 2**-148))
    uniform("rcp.approx.ftz rsqrt.approx.ftz rsqrt.approx", ["f64"], 1, (2**-19, 0))
    uniform("ex2.approx tanh.approx", ["f16", "f16x2"], 1, (2**-9, 2**-24))
    uniform("ex2.approx.ftz tanh.approx", ["bf16", "bf16x2"], 1, (2**-7, 0))
    for opcode in ("sin.approx.f32", "cos.approx.f32"):
        plain(opcode, "f32", "unit.f32", bound=(0, 2**-20))


def _comparisons():
    ordered = ["eq", "ne", "lt", "le", "gt", "ge"]
    for name in ("f32", "f64", "f16", "bf16", "ftz.f32", "s16", "s32", "u32", "s64", "u64"):
        relations = [*ordered, *(f"{item}u" for item in ordered), "num", "nan"] if "f" in name else ordered
        text = "".join(f"setp.{relation}.{name} d{n}, a0, a1;" for n, relation in enumerate(relations))
        custom(f"setp.{name}", text, ["pred"] * len(relations), [name.removeprefix("ftz.")] * 2)
    custom("setp.xor", "setp.lt.xor.s32 d0|d1, a0, a1, !a2;", ["pred"] * 2, ["s32", "s32", "pred"])
    custom("setp.f16x2", "setp.lt.f16x2 d0|d1, a0, a1;", ["pred"] * 2, ["f16x2"] * 2)
    for form in ("u32.f32", "f32.s32", "f16.f16", "f16x2.f16x2", "u32.f16x2", "bf16x2.bf16x2", "u32.bf16"):
        result, name = form.split(".")
        plain(f"set.le.{result}.{name}", result, name, name)
    plain("selp.f32", "f32", "f32", "f32", "pred")
    plain("slct.b32.f32", "b32", "bits", "bits", "f32")
    for test, name in product(("finite", "infinite", "number", "notanumber", "normal", "subnormal"), ("f32", "f64")):
        plain(f"testp.{test}.{name}", "pred", name)


def _conversions():
    def convert(modifiers, to, source):
        plain(".".join(filter(None, ("cvt", modifiers, to, source))), to, source)

    for to, source in product(("s8", "u8", "s16", "u32", "s32", "s64", "u64"), ("s8", "u16", "s32", "u32", "s64")):
        convert("", to, source)
        if int(to[1:]) < int(source[1:]):
            convert("sat", to, source)
    for to, source in product(("s8", "u8", *INTEGERS), ("f32", "f64", "f16")):
        for mode in MODES if to == "s32" else ("rz",):
            convert(f"{mode}i", to, source)
    for to, source in product(("f32", "f64", "f16", "bf16"), INTEGERS[1:]):
        for mode in MODES if source in ("s32", "s64") else ("rn",):
            convert(mode, to, source)
    for mode in MODES:
        for to, source in (("f32", "f64"), ("f16", "f32"), ("f16", "f64"), ("bf16", "f32"), ("bf16", "f64")):
            convert(mode, to, source)
        for name in ("f32", "f64", "f16"):
            convert(f"{mode}i", name, name)
    for text in [
        ",f64,f32",
        ",f32,f16",
        ",f32,bf16",
        ",f64,f16",
        "ftz,f64,f32",
        "rn.ftz,f32,f64",
        "sat,f32,f32",
        "ftz,f32,f32",
        "rpi.ftz,s32,f32",
        "rzi,s32,bf16",
        "rn,bf16,f16",
        "rn,f16,bf16",
        "rna,tf32,f32",
        "rn,tf32,f32",
        "rz,tf32,f32",
        "rna.satfinite,tf32,f32",
        "rn.satfinite,f16,f32",
        "rn.relu,bf16,f32",
        "rn,f16x2,e4m3x2",
        "rn,f16x2,e5m2x2",
        "rn.satfinite,e4m3x2,f16x2",
        "rn.satfinite,e5m2x2,f16x2",
    ]:
        convert(*text.split(","))
    for opcode in (
        "rn.f16x2",
        "rz.f16x2",
        "rn.bf16x2",
        "rn.relu.f16x2",
        "rn.satfinite.bf16x2",
        "rn.satfinite.e4m3x2",
        "rn.satfinite.e5m2x2",
        "rn.satfinite.relu.e4m3x2",
    ):
        text = f"mov.b32 r, 0f40400000; cvt.{opcode}.f32 d0, a0, r;"
        custom(f"cvt.{opcode}.f32", text, [opcode.split(".")[-1]], ["f32"])
    plain("cvt.pack.sat.s16.s32", "b32", "s32", "s32")
    plain("cvt.pack.sat.u8.s32.b32", "b32", "s32", "s32", "bits")


def _atomics():
    forms = "add.u32 add.u64 add.f32 add.f64 min.s32 max.u32 max.s64 inc.u32 dec.u32 xor.b32 exch.b64 cas.b32 cas.b16"
    for form, (space, at) in product(
        [*forms.split(), *(f"add.noftz.{name}" for name in HALVES)], (("global", "[outputs]"), ("shared", "[cell]"))
    ):
        name = form.split(".")[-1]
        bits, operands = f"{space}.b{width(name)}", "a1, a2" if "cas" in form else "a1"
        text = f"st.{bits} {at}, a0; atom.{space}.{form} d0, {at}, {operands}; ld.{bits} d1, {at};"
        custom(f"atom.{space}.{form}", text, [name] * 2, [name] * (3 if "cas" in form else 2))


def _warps():
    for mode, segment in product(("up", "down", "bfly", "idx"), (32, 8)):
        control = (32 - segment) << 8 | 31 * (mode != "up")
        text = f"shfl.sync.{mode}.b32 d0|d1, a0, a1, {control}, -1; shfl.sync.{mode}.b32 d2|d3, a0, 5, {control}, -1;"
        custom(f"shfl.{mode}.{segment}", text, ["b32", "pred"] * 2, ["bits", "below40"])
    # The lanes divide into three groups, each with its own mask.
    groups = "match.any.sync.b32 r, a0, -1;"
    text = "vote.sync.ballot.b32 d0, a1, r; vote.sync.any.pred d1, a1, r;"
    text += "vote.sync.all.pred d2, !a1, r; vote.sync.uni.pred d3, a1, r;"
    custom("vote", groups.replace("a0", "a2") + text, ["b32", "pred", "pred", "pred"], ["bits", "pred", "below12"])
    text = "match.any.sync.b32 d0, a1, r; match.all.sync.b32 d1|d2, a1, r;"
    custom("match", groups + text, ["b32", "b32", "pred"], ["below12", "below2"])
    for form in ("add.s32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32"):
        text = f"redux.sync.{form} d0, a1, r; redux.sync.{form} d1, a1, -1;"
        custom(f"redux.{form}", groups + text, ["b32"] * 2, ["below12", "bits"])
    text = "mov.b32 d0, 0; @!a0 bra skip; activemask.b32 d0; skip:"
    text += "elect.sync d1|d2, -1; mov.b32 d3, %lanemask_gt; mov.b32 d4, %lanemask_le;"
    custom("lanes", text, ["b32", "b32", "pred", "b32", "b32"], ["pred"])
    text = "bar.red.popc.u32 d0, 0, a0; bar.red.and.pred d1, 1, 32, a0; bar.red.or.pred d2, 0, !a0;"
    custom("bar.red", text, ["b32", "pred", "pred"], ["pred"])


def _matrices():
    fill = "st.shared.v4.b32 [cell], {a0, a1, a2, a3}; bar.sync 0; mov.u32 r, tile; mad.lo.u32 r, a4, 16, r;"
    for count, trans in product((1, 2, 4), ("", ".trans")):
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {registers('d', 0, count)}, [r];"
        custom(f"ldmatrix.x{count}{trans}", fill + text, ["b32"] * count, [*["bits"] * 4, "below32"])
    plain("movmatrix.sync.aligned.m8n8.trans.b16", "b32", "bits")
    for form in [
        "m16n8k16 f32 f16 4 2 4",
        "m16n8k8 f32 f16 2 1 4",
        "m16n8k16 f16 f16 4 2 2",
        "m16n8k8 f16 f16 2 1 2",
        "m16n8k16 f32 bf16 4 2 4",
        "m16n8k8 f32 bf16 2 1 4",
        "m16n8k8 f32 tf32 4 2 4",
        "m16n8k4 f32 tf32 2 1 4",
        "m8n8k4 f64 f64 1 1 2",
        "m16n8k4 f64 f64 2 1 4",
        "m16n8k8 f64 f64 4 2 4",
        "m16n8k16 f64 f64 8 4 4",
        "m16n8k32 f32 e4m3 4 2 4",
        "m16n8k32 f32 e5m2 4 2 4",
        "m8n8k16 s32 s8 1 1 2",
        "m16n8k16 s32 u8 2 1 4",
        "m16n8k32 s32 s8 4 2 4",
    ]:
        shape, result, name, *counts = form.split()
        a, b, c = map(int, counts)
        opcode = f"mma.sync.aligned.{shape}.row.col.{result}.{name}.{name}.{result}"
        text = f"{opcode} {registers('d', 0, c)}, "
        text += f"{registers('a', 0, a)}, {registers('a', a, b)}, {registers('a', a + b, c)};"
        results, held = ["f16x2" if result == "f16" else result] * c, name.replace("tf32", "f32")
        if result == "s32":
            custom(opcode, text, results, ["bits"] * (a + b + c))
            continue
        bound = {"f64": None, "f16": (2**-10, 2**-10)}.get(result, (0, 2**-8 if name[0] == "e" else 2**-19))
        for scale, limit in (("whole", None), ("unit", bound)):
            custom(f"{opcode}.{scale}", text, results, [f"{scale}.{held}"] * (a + b) + [f"{scale}.{result}"] * c, limit)


for group in (_integers, _bits, _floats, _comparisons, _conversions, _atomics, _warps, _matrices):
    group()
