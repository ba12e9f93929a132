"""Share the autotuning of the peers' Triton kernels among processes.

mamba_ssm's scan alone has a hundred configurations, which one process takes minutes to compile. So each process times
a share of them, and all then use the winners. A kernel that no `Case.tuning` reached tunes itself as usual.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from benchmarks import timing

Times = dict[tuple[str, str], float]  # by kernel and configuration
Winners = Mapping[str, str]


def _kernel(tuner: Any, options: Mapping[str, Any]) -> str:
    """Its name, the sizes by which it tunes, and its float dtypes. Packed sequences so tune as whole ones do."""
    arguments = {**tuner.nargs, **options}
    dtypes = {str(value.dtype) for value in arguments.values() if "float" in str(getattr(value, "dtype", ""))}
    sizes = [arguments.get(name) for name in tuner.keys]
    return f"{tuner.base_fn.__module__}.{tuner.base_fn.__name__} {sizes} {sorted(dtypes)}"


def _bench(function: Any, quantiles: tuple[float, ...]) -> list[float]:
    """Triton's own spends an eighth of a second on each configuration."""
    return [timing.least_time(function)] * len(quantiles)


@contextmanager
def timing_share(share: int, shares: int) -> Iterator[Times]:
    """Within this context, a kernel that autotunes only times this share of its configurations, and gives no result."""
    from triton.runtime.autotuner import Autotuner, Config

    times: Times = {}
    seen, turns = set(), itertools.cycle(range(shares))

    def run(tuner: Any, *arguments: Any, **options: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        # Callers read its tile sizes. vLLM would also keep it for later calls, if it had no hook.
        tuner.best_config = Config(tuner.configs[0].kwargs, pre_hook=lambda _: None)
        if (kernel := _kernel(tuner, options)) not in seen:
            seen.add(kernel)
            for config in [config for config in tuner.prune_configs(options) if next(turns) == share]:
                times[kernel, str(config)] = tuner._bench(*arguments, config=config, **options)[0]
        tuner.nargs = None

    with mock.patch.multiple(Autotuner, run=run, do_bench=staticmethod(_bench)):
        yield times


def winners_of(shares: Iterable[Times]) -> Winners:
    slowest_first = sorted((item for times in shares for item in times.items()), key=lambda item: -item[1])
    return {kernel: config for (kernel, config), time in slowest_first if time < float("inf")}


@contextmanager
def using(winners: Winners) -> Iterator[None]:
    try:
        from triton.runtime.autotuner import Autotuner
    except ImportError:
        Autotuner = None
    if Autotuner is None:
        yield
        return

    def prune(tuner: Any, options: Mapping[str, Any], usual: Any = Autotuner.prune_configs) -> list[Any]:
        configs, winner = usual(tuner, options), winners.get(_kernel(tuner, options))
        return [config for config in configs if str(config) == winner][:1] or configs

    with mock.patch.multiple(Autotuner, prune_configs=prune, do_bench=staticmethod(_bench)):
        yield
