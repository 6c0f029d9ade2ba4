"""Which form of a stored policy a command takes."""

from pathlib import Path

from bellmax.cli.flags import Parser
from bellmax.policies.loading import load_policy
from bellmax.policies.policy import Policy


def add_sampling(parser: Parser) -> None:
    words = "draw actions from the learned distribution, in place of taking the likeliest"
    parser.add_argument("--sampled", action="store_true", help=words)


def policy(path: Path, sampled: bool) -> Policy:
    return load_policy(path).sampled() if sampled else load_policy(path)
