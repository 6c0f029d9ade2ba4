"""Loading a policy from its file, or from the run that made it."""

from pathlib import Path

from bellmax.errors import FileError, shell_word
from bellmax.networks.config import Network
from bellmax.policies import storage
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.policy import Policy
from bellmax.settings import checked
from bellmax.storage.files import PathLike
from bellmax.storage.folder import RunFolder


def load_policy(path: PathLike, *, network: Network | None = None) -> Policy:
    """Reads a policy file. Nothing in it is imported or run.

    Args:
        path: A file that `Policy.save` wrote, or a run folder.
        network: The `Network` that it was trained with, if that had your own modules. They alone are needed.
    """
    network = checked(network, Network | None, "network")
    return Policy(PolicyEngine.of(storage.load(_policy_file(Path(path).expanduser()), network)))


def _policy_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    own = RunFolder(path).last_policy
    if not own.exists() and (inner := sorted(path.glob(f"*/{own.name}"))):
        raise FileError(f"{path} holds several runs. Name one, such as {shell_word(inner[0].parent)}.")
    return own
