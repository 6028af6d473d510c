"""A run's plugins: what each needs, and how one of its hooks is called."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from trl_ext.api.host_host import Host
from trl_ext.api.plugin import Needs, Plugin
from trl_ext.api.run import Run
from trl_ext.errors import PluginError, UsageError
from trl_ext.pipeline import hook_results as checks
from trl_ext.pipeline import hook_results_effects as effects
from trl_ext.pipeline.hooks import HookDispatcher

T = TypeVar("T")
TRACE = "TRL_EXT_TRACE"
"""The environment variable that has every call of a hook printed."""


class PluginRegistry:
    def __init__(self, plugins: Mapping[str, Plugin], host: Host) -> None:
        self.plugins, self._host = plugins, host
        self._traces = os.environ.get(TRACE, "0") not in ("", "0")
        self.hooks = HookDispatcher(plugins, before=self._before_hook, after=self._after_hook)
        self.runs = {name: Run(name, host) for name in plugins}
        self.needs = dict.fromkeys(plugins, Needs())

    def set_up(self) -> None:
        """Call every plugin's `setup`."""
        for name in self.plugins_with("setup"):
            self.needs[name] = self.call(name, "setup", checks.check_needs)
            for hook in self.needs[name].unused_hooks:
                self.hooks.drop(name, hook)

    def plugins_with(self, hook: str) -> list[str]:
        """The plugins that have this hook, in recipe order."""
        return self.hooks.plugins_with(hook)

    @property
    def whole_loss_plugins(self) -> list[str]:
        """The plugins whose objective takes every row. A run may have one."""
        return [name for name in self.plugins_with("objective") if self.needs[name].all_rows]

    def call(self, name: str, hook: str, check: Callable[[Any], T], **arguments: Any) -> T:
        """Call one plugin's hook, and pass its result through `check`. Where all ranks call it, all get its error."""
        with self._sharing_errors(hook):
            try:
                # The plugin gets lists of its own, which it may edit in place.
                own = {key: list(value) if type(value) is list else value for key, value in arguments.items()}
                result = check(self.hooks.call(name, hook, {"run": self.runs[name], **own}))
                if name not in self._host.metrics.plugins_counting_effects and hook in effects.HOOKS_WITH_EFFECTS:
                    self._host.metrics.record(name, hook, "change", effects.has_changed(hook, arguments, result))
                return result
            except PluginError:
                raise
            except UsageError as error:
                raise UsageError(f"Plugin {name!r}: {error}") from error
            except Exception as error:
                raise self.plugin_error(name, f"{hook}: {type(error).__name__}: {error}") from error

    def plugin_error(self, name: str, what: str) -> PluginError:
        return PluginError(f"At step {self._host.clock.step}, plugin {name!r} failed in {what}")

    def _sharing_errors(self, hook: str) -> AbstractContextManager[None]:
        runs_on_one_rank = self._host.metrics.on_micro_batch or hook in ("setup", "diagnose", "state_dict")
        return nullcontext() if runs_on_one_rank else self._host.services.propagate_errors()

    def _before_hook(self, name: str, hook: str) -> None:
        self._host.metrics.start_timer()

    def _after_hook(self, name: str, hook: str) -> None:
        seconds = self._host.metrics.stop_timer(name)
        if self._traces:
            where = f"rank {self._host.args.process_index}, batch {self._host.clock.batch}"
            print(f"trl-ext: {where}: {name}.{hook} took {1000 * seconds:.2f} ms", file=sys.stderr)
