"""What a run shows on standard error: a live bar in a terminal or notebook, plain lines in a log file."""

import contextlib
import importlib
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

BAR_SECONDS = 0.1
LINE_SECONDS = 10.0
"""The time between plain lines. The bar also waits this long for the program to finish a line that it has begun."""
SHOWN = {"return": "return {:,g}", "baseline": "baseline {:,g}", "length": "length {:,.0f}", "regret": "regret {:,g}"}
SHOWN_WHEN_WIDE = {"value_loss": "value loss {:.2g}", "kl": "KL {:.2g}"}
ADVICE = {
    "environment": 'more num_envs, with workers="auto"; or a compiled environment',
    "acting": "more num_envs, since one call of the policy serves them all",
    "waiting for actors": "more actors, or more rollout_steps",
    "learning": "a larger batch_size with fewer updates, or a smaller network",
}


class SharedStream:
    """Wraps a stream that shares the bar's terminal. It calls `announce` before it writes each text unchanged."""

    def __init__(self, stream: TextIO, announce: Callable[[str], None]) -> None:
        self._stream = stream
        self._announce = announce

    def write(self, text: str) -> int:
        if text and isinstance(text, str):
            self._announce(text)
        count = self._stream.write(text)
        self._stream.flush()
        return count

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Display:
    def __init__(self, title: str, total: int, shown: bool, scores: Mapping[str, str] | None = None) -> None:
        """`scores` maps the names of further metrics to show to their labels."""
        self._shown = SHOWN | {
            metric: label.replace("{", "{{").replace("}", "}}") + " {:,g}" for metric, label in (scores or {}).items()
        }
        self._title = title
        self._total = total
        as_typed: dict[str, Any] = {"highlight": False, "markup": False, "emoji": False}
        self._console = Console(file=sys.stderr, stderr=True, quiet=not shown, **as_typed)
        self._live = shown and (self._console.is_interactive or self._console.is_jupyter)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,  # A thread that redraws would compete with the run.
            expand=True,
            transient=True,
            redirect_stdout=False,  # Rich would send the program's text to standard error, and read it as markup.
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("compiling", total=total)
        self._shown_at = time.monotonic()
        self._cell_output: Any = None
        self._line_is_open = False
        self._ending = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.say(self._title)
        if self._live and self._console.is_jupyter:  # Rich's own live display would need ipywidgets.
            self._cell_output = importlib.import_module("IPython.display").display(self._bar, display_id=True)
            self._ending.callback(self._cell_output.update, {"text/plain": ""}, raw=True)
        elif self._live:
            self._ending.enter_context(self._bar)
            for stream, redirect in (sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr):
                if Console(file=stream).is_terminal:
                    self._ending.enter_context(redirect(cast(TextIO, SharedStream(stream, self._make_room))))
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.close()

    def _make_room(self, text: str) -> None:
        """Takes the bar off the screen until the next update."""
        self._bar.stop()
        self._line_is_open = not text.endswith("\n")

    def _end_open_line(self) -> None:
        if self._line_is_open:
            self._console.line()
            self._line_is_open = False

    def say(self, text: str) -> None:
        self._end_open_line()
        self._console.print(text, soft_wrap=True)

    def update(self, steps: int, metrics: Mapping[str, float], done: float | None = None) -> None:
        """`done` is the part of the total that is done, where the total is not one of steps."""
        done = steps if done is None else done
        pause = BAR_SECONDS if self._live and not self._line_is_open else LINE_SECONDS
        if time.monotonic() - self._shown_at < pause:
            return
        self._shown_at = time.monotonic()
        line = self._line(steps, metrics)
        if not self._live:
            self.say(f"{min(done / self._total, 1):4.0%}  {line}")
            return
        self._bar.update(self._task, completed=done, description=line)
        if self._cell_output:
            self._cell_output.update(self._bar)
        else:
            self._end_open_line()
            self._bar.start()
            self._bar.refresh()

    def _line(self, steps: int, metrics: Mapping[str, float]) -> str:
        wide = SHOWN_WHEN_WIDE if self._console.width >= 120 or not self._live else {}
        forms = self._shown | wide | {"steps_per_second": "{:,.0f} steps/s"}
        parts = [form.format(float(f"{metrics[name]:.4g}")) for name, form in forms.items() if name in metrics]
        return "  ".join([f"{steps:,} steps", *parts])

    def summarize(self, steps: int, seconds: Mapping[str, float]) -> None:
        """Prints the closing summary. `seconds` divides the whole time of the run by activity."""
        total = sum(seconds.values())
        self.say(f"Trained to {steps:,} steps in {total:,.1f} s.")
        self.say("Time: " + ", ".join(f"{name} {spent / total:.0%}" for name, spent in seconds.items()) + ".")
        largest = max(seconds, key=seconds.__getitem__)
        if largest in ADVICE:
            self.say(f"To go faster, try {ADVICE[largest]}.")
