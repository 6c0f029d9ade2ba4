"""What a run shows on standard error: a live bar in a terminal or notebook, plain lines in a log file."""

import importlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LINE_SECONDS = 10.0
SHOWN = {"return": "return {:,g}", "length": "length {:,.0f}", "eval_return": "eval {:,g}"}
SHOWN |= {"regret": "regret {:,g}"}
SHOWN_WHEN_WIDE = {"value_loss": "value loss {:.2g}", "kl": "KL {:.2g}"}
ADVICE = {
    "environment": 'more num_envs, with workers="auto"; or a compiled environment',
    "acting": "more num_envs, since one call of the policy serves them all",
    "waiting for actors": "more actors, or more rollout_steps",
    "learning": "a larger batch_size with fewer updates, or a smaller network",
}


class Display:
    def __init__(self, title: str, total: int, shown: bool) -> None:
        self._title, self._total, self._console = title, total, Console(stderr=True, quiet=not shown, highlight=False)
        self._live = shown and (self._console.is_interactive or self._console.is_jupyter)
        columns = (
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
        )
        # Redrawing from `update` alone keeps a thread from competing with the run.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, expand=True, transient=True)
        self._task, self._shown_at = self._bar.add_task("compiling", total=total), time.monotonic()
        self._cell_output: Any = None

    def __enter__(self) -> Self:
        self.say(self._title)
        if self._live and self._console.is_jupyter:  # Rich's own live display would need ipywidgets.
            self._cell_output = importlib.import_module("IPython.display").display(self._bar, display_id=True)
        elif self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._cell_output:
            self._cell_output.update({"text/plain": ""}, raw=True)
        elif self._live:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, soft_wrap=True)

    def update(self, steps: int, metrics: Mapping[str, float]) -> None:
        if time.monotonic() - self._shown_at < (0.1 if self._live else LINE_SECONDS):
            return
        self._shown_at = time.monotonic()
        if self._live:
            self._bar.update(self._task, completed=steps, description=self._line(steps, metrics), refresh=True)
            if self._cell_output:
                self._cell_output.update(self._bar)
        else:
            self.say(f"{min(steps / self._total, 1):4.0%}  {self._line(steps, metrics)}")

    def _line(self, steps: int, metrics: Mapping[str, float]) -> str:
        wide = SHOWN_WHEN_WIDE if self._console.width >= 120 or not self._live else {}
        forms = SHOWN | wide | {"steps_per_second": "{:,.0f} steps/s"}
        parts = [form.format(float(f"{metrics[name]:.4g}")) for name, form in forms.items() if name in metrics]
        return "  ".join([f"{steps:,} steps", *parts])

    def summarize(self, steps: int, returns: Sequence[float], seconds: Mapping[str, float]) -> None:
        """`seconds` holds the whole time of the run, by what it went to."""
        total = sum(seconds.values())
        recent = "last training episode" if len(returns) == 1 else f"last {len(returns)} training episodes"
        score = f" Mean return of the {recent}: {sum(returns) / len(returns):,.5g}." if returns else ""
        self.say(f"Trained to {steps:,} steps in {total:,.1f} s.{score}")
        self.say("Time: " + ", ".join(f"{name} {spent / total:.0%}" for name, spent in seconds.items()) + ".")
        largest = max(seconds, key=seconds.__getitem__)
        if largest in ADVICE:
            self.say(f"To go faster, try {ADVICE[largest]}.")
