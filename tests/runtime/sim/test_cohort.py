"""However threads diverge and merge, each computes what it would alone."""

import random

import numpy as np
import pytest

from tests.runtime.sim.kernels import run

NAMES = "abcd"


class Program:
    """A random nest of branches, loops, jumps and calls, written both in C++ and in Python."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.cuda, self.python = [], ["def thread(a, b, c, d, block):"]
        self.statements(depth=1, in_loop=False, count=6)
        self.emit(1, "", "return a ^ b ^ c ^ d")

    def emit(self, depth, cuda, python):
        self.cuda.append(cuda)
        self.python.append("  " * depth + python)

    def value(self):
        x, y = self.random.choices([*NAMES, *NAMES, "block", "7"], k=2)
        return f"((({x} * {self.random.randrange(3, 99)} {self.random.choice('+^|')} {y}) >> 1) & 1023)"

    def statements(self, depth, in_loop, count):
        for _ in range(count):
            kind = self.random.choice(["set", "set", "call", "jump", *["if", "if", "for"] * (depth < 5)])
            name, value = self.random.choice(NAMES), self.value()
            if kind == "set":
                self.emit(depth, f"{name} = {value};", f"{name} = {value}")
            elif kind == "call":
                self.emit(depth, f"{name} = odd_part({value});", f"{name} = odd_part({value})")
            elif kind == "jump":
                jump = self.random.choice(["break", "continue"] * 2 * in_loop + [f"return {name}"])
                self.emit(depth, f"if ({value} % 7 == 0) {jump};", f"if {value} % 7 == 0: {jump}")
            elif kind == "if":
                self.emit(depth, f"if ({value} % 3) {{", f"if {value} % 3:")
                self.statements(depth + 1, in_loop, 2)
                self.emit(depth, "} else {", "else:")
                self.statements(depth + 1, in_loop, 1)
                self.cuda.append("}")
            else:
                self.emit(depth, f"for (int n = {value} % 13; n--;) {{", f"for _ in range({value} % 13):")
                self.statements(depth + 1, True, 2)
                self.cuda.append("}")


def odd_part(x):
    return x // (x & -x) if x else 0


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_each_thread_its_own_answer(seed):
    program = Program(seed)
    prelude = f"""
    __device__ __noinline__ int odd_part(int x) {{ while (x && x % 2 == 0) x /= 2; return x; }}
    __device__ int thread(int a, int b, int c, int d, int block) {{ {" ".join(program.cuda)} return a ^ b ^ c ^ d; }}"""
    scope = {"odd_part": odd_part}
    exec("\n".join(program.python), scope)
    out = run(
        "out[i] = thread(i, t, n, 1, blockIdx.x);",
        prelude=prelude,
        grid=2,
        block=40,
        out=np.zeros(80, np.int32),
        n=np.int32(5),
    )
    assert out.tolist() == [scope["thread"](i, i % 40, 5, 1, i // 40) for i in range(80)]
