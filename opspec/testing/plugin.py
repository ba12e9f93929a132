"""The pytest plugin: one test for each op that `--opspec` or the setting `opspec_targets` names."""

import contextlib
from typing import Any

import pytest

from opspec.errors import Error
from opspec.operation import Operation
from opspec.testing.fuzz_target import BACKENDS
from opspec.testing.fuzzer import fuzz
from opspec.testing.report import SHORT_RUN
from opspec.testing.targets import find


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opspec", "fuzzing GPU ops")
    add = group.addoption
    add("--opspec", action="append", metavar="TARGET", help="Fuzz the ops of a module, file.py or file.py:name.")
    add("--opspec-examples", type=int, metavar="N", help="Cases for each op (100 or more).")
    add("--opspec-seed", type=int, default=0, metavar="S", help="What decides the cases (0).")
    add("--opspec-backend", choices=BACKENDS, help="Where kernels run. The default is a GPU if there is one.")
    add("--opspec-arch", metavar="ARCH", help="As sm_80. The default is the GPU's, or the simulator's.")
    add("--opspec-strict", action="store_true", help="Fail an op that has a note, or that was not wholly checked.")
    parser.addini("opspec_targets", "Ops to fuzz whenever pytest runs the whole suite.", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "opspec: fuzzes an op against its reference")


def _ops(config: pytest.Config) -> list[Operation]:
    named = config.getoption("opspec")
    ops = find(named) if named else []
    if config.args_source != pytest.Config.ArgsSource.ARGS and (configured := config.getini("opspec_targets")):
        with contextlib.chdir(config.rootpath):
            ops += find(configured)
    return list(dict.fromkeys(ops))


@pytest.hookimpl(tryfirst=True)  # before -k and -m select
def pytest_collection_modifyitems(session: pytest.Session, config: pytest.Config, items: list[pytest.Item]) -> None:
    try:
        ops = _ops(config)
    except Error as error:
        raise pytest.UsageError(f"opspec: {error}") from None
    names = [op.__name__ for op in ops]
    for index, (op, name) in enumerate(zip(ops, names, strict=True)):
        label = name if names.count(name) == 1 else f"{name}[{names[:index].count(name)}]"
        items.append(OpItem.from_parent(session, name=label, nodeid=f"opspec::{label}", op=op))
        config.hook.pytest_itemcollected(item=items[-1])


class OpItem(pytest.Item):
    def __init__(self, *, op: Operation, **node: Any) -> None:
        super().__init__(**node)
        self.op = op
        self.add_marker("opspec")

    def runtest(self) -> None:
        names = ("examples", "seed", "backend", "arch", "strict")
        report = fuzz(self.op, **{name: self.config.getoption(f"opspec_{name}") for name in names})
        if remarks := report.remarks + [SHORT_RUN] * report.short:
            self.add_report_section("call", "opspec", "\n".join(remarks))
        self.user_properties.append(("verdict", report.verdict))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, AssertionError | Error):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[str, int, str]:
        code = self.op._declaration.reference.__code__
        return code.co_filename, code.co_firstlineno - 1, self.name
