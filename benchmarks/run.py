"""Runs each workload beside its peers, and writes the tables of docs/performance.md. Keep the machine idle."""

import argparse
import compileall
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from loopback import FENCE, is_fenced
from tables import write_row

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/performance.md"
PACKAGES = {
    "solver": ["ortools==9.15.6755"],  # It is pinned here, since job-shop-lib needs an older one.
    "instances": ["job-shop-lib"],
    "peers": [
        "torch",
        "stable-baselines3",
        "sb3-contrib",
        "sbx-rl",
        "rejax",
        "envpool",
        "cpprb",
        "rltools",
        "mkl",
        "mkl-include",
        "gymnasium[mujoco]",
        "supersuit",
        "mpe2",
        "gymnasium-robotics",
        "ale-py",
        "opencv-python-headless",
        "six",
        "ml-dtypes!=0.7.0",
    ],
    "tf-agents": ["tf-agents[reverb]", "numpy<2", "scikit-learn"],
}


class Contender(NamedTuple):
    name: str
    script: str
    variants: tuple[str, ...]
    """Such as thread counts. One run of each picks the best."""

    @property
    def environment(self) -> str | None:
        return {"ours": None, "tensorflow_agents": "tf-agents"}.get(self.script, "peers")


OURS = Contender("Bellmax", "ours", ("scanned",))
WARM = OURS._replace(name="Bellmax warm")
STOCK = Contender("Bellmax stock", "ours", ("stock",))
SB3 = Contender("SB3", "baselines", ("sb3:1", "sb3:2"))
SBX = Contender("SBX", "baselines", ("sbx",))
RLTOOLS = Contender("RLtools", "others", ("rltools",))
TFA = Contender("TF-Agents", "tensorflow_agents", ("-",))
SYNC, ASYNC = (Contender(f"Gymnasium {mode}", "others", (mode,)) for mode in ("sync", "async"))
WORKLOADS = {
    "ppo-cartpole": [OURS, SB3, SBX, TFA],
    "ppo-cheetah": [OURS, SB3, SBX],
    "ppo-lstm": [OURS, Contender("sb3-contrib", "baselines", ("contrib:1", "contrib:2"))],
    "dqn-cartpole": [OURS, SB3, SBX, TFA],
    "dqn-bursts": [OURS, SB3, SBX],
    "sac-cheetah": [OURS, SB3, SBX],
    "ppo-compiled": [OURS, Contender("rejax", "others", ("rejax",))],
    "ppo-pixels": [OURS, SB3],
    "dqn-pixels": [OURS, SB3],
    "envs-cheetah": [OURS, Contender("EnvPool", "others", ("envpool",)), SYNC, ASYNC],
    "envs-cartpole": [OURS, SYNC, ASYNC],
    "replay": [
        OURS,
        Contender("cpprb", "others", ("cpprb",)),
        TFA._replace(name="Reverb"),
        Contender("Bellmax call by call", "ours", ("calls",)),
    ],
    "solve-cartpole": [OURS, WARM, STOCK, SB3._replace(variants=("sb3:1",)), SBX],
    "solve-pendulum": [OURS, WARM, STOCK, SB3._replace(variants=("sb3:2",)), SBX, RLTOOLS],
}
Result = dict[str, float]


def python_of(environment: str | None) -> Path:
    if environment is None:
        # As pip does for the peers. Python may have been told to keep no bytecode itself.
        compileall.compile_dir(HERE.parent / "src", quiet=1)
        return Path(sys.executable)
    folder = HERE.parent / f".venv-{environment}"
    if not (folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pins = ["-c", HERE / "constraints.txt"]
        subprocess.run([folder / "bin/pip", "install", "-q", *pins, *PACKAGES[environment]], check=True)
        (folder / ".installed").touch()
    return folder / "bin/python"


def run_once(workload: str, contender: Contender, variant: str, seed: int, cache: str) -> Result:
    command = [
        python_of(contender.environment),
        HERE / f"contenders/{contender.script}.py",
        workload,
        variant,
        str(seed),
    ]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    if contender in (OURS, WARM) and workload.startswith("solve-"):  # The cold run fills the cache for the warm one.
        variables |= {"JAX_COMPILATION_CACHE_DIR": f"{cache}/{seed}", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    fence = FENCE if contender.environment == "tf-agents" and not is_fenced() else []
    done = subprocess.run(
        [*fence, *command], env=variables | {"BENCH_STARTED": str(time.time())}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{contender.name} failed on {workload}:\n{done.stderr[-2000:]}")
    print(workload, contender.name, variant, done.stdout.splitlines()[-1], flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def measure(workload: str, runs: int) -> dict[str, Result]:
    """Medians. Contenders take turns, so that a slow spell of the machine hits them all."""
    results, chosen = {contender.name: [] for contender in WORKLOADS[workload]}, {}
    with tempfile.TemporaryDirectory() as cache:
        for seed in range(runs):
            for contender in WORKLOADS[workload]:
                variants = chosen.get(contender.name, contender.variants)
                tried = {variant: run_once(workload, contender, variant, seed, cache) for variant in variants}
                best = max(tried, key=lambda variant: tried[variant].get("rate", 0))
                chosen[contender.name] = (best,)
                results[contender.name].append(tried[best])
    return {
        name: {key: statistics.median(run[key] for run in some if key in run) for key in some[0]}
        for name, some in results.items()
    }


def rows_of(workload: str, results: dict[str, Result]) -> dict[str, list[str]]:
    """The workload's row in each table."""

    def listed(key: str, form: str, names: list[str]) -> str:
        return "; ".join(f"{name} {results[name][key]:{form}}" for name in names if key in results[name]) or "-"

    ours, others = results["Bellmax"], list(results)[1:]
    peers = [name for name in others if not name.startswith("Bellmax")]
    if workload.startswith("solve-"):
        own = [f"{results[each.name]['seconds']:.1f}" for each in (OURS, WARM, STOCK)]
        steps = listed("steps", ",.0f", [OURS.name, STOCK.name, *peers])
        return {"solving": [*own, listed("seconds", ".1f", peers), steps]}
    ratio = ours["rate"] / max(results[name]["rate"] for name in peers)
    rows = {"rates": [f"{ours['rate']:,.0f}", f"**{ratio:.2f}**", listed("rate", ",.0f", others)]}
    if "cold" in ours:
        rows["starts"] = [listed("cold", ".1f", list(results)), listed("return", ".0f", list(results))]
    if "share/learning" in ours:
        shares = [ours.get(f"share/{part}") for part in ("environment", "acting", "learning", "other")]
        rows["split"] = ["-" if share is None else f"{share:.0%}" for share in shares]
    return rows


def write_setup(environments: set[str | None]) -> None:
    info = Path("/proc/cpuinfo")
    model = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    write_row(
        PAGE,
        "setup",
        "Machine",
        [f"{os.cpu_count()} cores of {(model or [platform.machine()])[0]}, {platform.system()}, no GPU"],
    )
    for environment in sorted(environments, key=str):
        wanted = [
            re.split(r"[\[<]", name)[0]
            for name in PACKAGES.get(environment, ["gymnasium"])
            if name[:3] not in ("six", "ml-", "mkl")
        ]
        wanted += ["tensorflow", "dm-reverb"] if environment == "tf-agents" else ["jax"]
        script = "import sys, importlib.metadata as m; print(', '.join(f'{n} {m.version(n)}' for n in sys.argv[1:]))"
        versions = subprocess.check_output([python_of(environment), "-c", script, *wanted], text=True).strip()
        write_row(PAGE, "setup", (environment or "Bellmax"), [f"Python {platform.python_version()}, {versions}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--runs", type=int, help="default: 3, and 7 for solve-cartpole")
    arguments = parser.parse_args()
    workloads = arguments.workloads or list(WORKLOADS)
    if unknown := set(workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()!r}")
    write_setup({contender.environment for workload in workloads for contender in WORKLOADS[workload]})
    for workload in workloads:
        # The steps that solving CartPole takes vary sixfold with the seed.
        runs = arguments.runs or (7 if workload == "solve-cartpole" else 3)
        for table, cells in rows_of(workload, measure(workload, runs)).items():
            write_row(PAGE, table, workload, cells)


if __name__ == "__main__":
    main()
