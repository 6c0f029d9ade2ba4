"""`bellmax export` writes a policy as StableHLO, ONNX or LiteRT."""

from collections.abc import Sequence
from pathlib import Path

from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.export import programs
from bellmax.policies import storage
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.policy import engine_of, policy_of


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export", "Writes a policy as a program that runs without Bellmax.", usage="%(prog)s RUN [flags]")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, or a policy file")
    words = ".stablehlo, .onnx or .tflite (default: policy.stablehlo)"
    parser.add_argument("--out", type=Path, default=Path("policy.stablehlo"), metavar="FILE", help=words)
    parser.add_argument("--seat", metavar="NAME", help="in a game, the seat that the exported policy plays")
    stored.add_sampling(parser)
    flags = parser.read(arguments)
    policy = policy_of(PolicyEngine.of(storage.load(flags["run"], None, lambda spec: None)))  # It needs no rule.
    policy = policy.sampled() if flags["sampled"] else policy
    policy = policy.seat(flags["seat"]) if "seat" in flags else policy
    policy.export(flags["out"])
    print(f"Wrote {flags['out']}")
    for side, arrays in programs.signature(engine_of(policy).function, flags["out"].suffix).items():
        for name, array in arrays.items():
            print(f"  {side:7}{name}: {array.dtype}[{', '.join(map(str, array.shape))}]")
