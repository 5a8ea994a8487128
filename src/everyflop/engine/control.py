"""Pause, sleep and the change of weights, as the engine's leader runs them. No step is in flight."""

import hashlib
import logging
import os
from pathlib import Path
from typing import assert_never

from everyflop.core.config import EngineConfig
from everyflop.core.errors import EveryflopError, InputError, ModelError
from everyflop.engine import control_commands as commands
from everyflop.engine.control_commands import SLEEP_TAGS, AnyControl, ControlState
from everyflop.engine.intake import Intake
from everyflop.engine.rank_weights import RankWeights
from everyflop.engine.startup import Started
from everyflop.models.gguf.file import is_gguf
from everyflop.scheduler.scheduler import Scheduler

_SCHEDULING = "scheduling"
_RESTARTED = "it was restarted, and the last update went with the old process"

log = logging.getLogger(__name__)


class Control:
    def __init__(self, config: EngineConfig, started: Started) -> None:
        self.state = ControlState()
        self._config, self._can_reload = config, started.reloader is not None
        self._own_folder = started.info.model_folder
        self._ranks = RankWeights(config, started)
        self.intake = Intake(config, self._ranks, started.runner.device.type == "cuda")
        self._keeps_pages = False

    def run(self, command: AnyControl, scheduler: Scheduler) -> None:
        match command:
            case commands.Pause(clear_cache):
                self.state.paused, self._keeps_pages = True, not clear_cache
                if clear_cache:
                    _clear(scheduler)
            case commands.Resume():
                self.state.paused = self._keeps_pages = False
            case commands.Sleep(level):
                self._sleep(level, scheduler)
            case commands.WakeUp(tags):
                self._wake(tags)
            case commands.InitTransfer(info):
                self.intake.connect(info)
            case commands.CloseTransfer():
                self.intake.disconnect()
            case commands.StartUpdate(is_checkpoint_format):
                self.intake.start(is_checkpoint_format)
            case commands.UpdateWeights(info):
                self.intake.add(info)
            case commands.FinishUpdate():
                with self.intake.finishing() as folder:
                    self._change_weights(folder, scheduler)
            case commands.ReloadWeights(folder):
                self.intake.drop()
                self._change_weights(os.path.abspath(folder) if folder else self._own_folder, scheduler)
            case commands.Restore(state):
                self._restore(state, scheduler)
            case commands.GetState():
                pass
            case _:
                assert_never(command)

    def _sleep(self, level: int, scheduler: Scheduler) -> None:
        state = self.state
        if level == 0:
            state.asleep = state.asleep or [_SCHEDULING]
            return
        if not self._config.enable_sleep_mode:
            raise InputError("Sleep needs --enable-sleep-mode (enable_sleep_mode=True).")
        _clear(scheduler)
        was_asleep, state.asleep = state.asleep, list(SLEEP_TAGS)
        if level == 2:
            state.lost = "sleep at level 2 dropped them"
        try:
            self._ranks.on_all_ranks(self._ranks.sleep, state.lost is None)
        except ModelError:
            # One rank may be asleep when another finds no host memory.
            if not was_asleep:
                self._wake(None)
            raise

    def _wake(self, tags: list[str] | None) -> None:
        if unknown := set(tags or ()) - {*SLEEP_TAGS, _SCHEDULING}:
            raise InputError(f"The tags are {' and '.join(SLEEP_TAGS)}, not {min(unknown)!r:.80}.")
        if woken := [tag for tag in SLEEP_TAGS if tag in self.state.asleep and (not tags or tag in tags)]:
            self._ranks.on_all_ranks(self._ranks.wake, woken)
        self.state.asleep = [tag for tag in SLEEP_TAGS if tag in self.state.asleep and tag not in woken]

    def _change_weights(self, folder: str | None, scheduler: Scheduler) -> None:
        """Every rank first builds all of the new model, a layer at a time, and keeps none of it."""
        state = self.state
        if not self._can_reload:
            raise InputError("Changing the weights needs --weight-transfer-config or --enable-sleep-mode.")
        if folder != self._own_folder and any(is_gguf(Path(each)) for each in (self._own_folder, folder) if each):
            raise InputError("A GGUF file can only be read again by the engine that it started. Train on safetensors.")
        if "weights" in state.asleep:
            raise InputError("The weights are asleep. Wake them first, with the tag weights.")
        source = folder and (folder, self._config.load_format if folder == self._own_folder else "auto")
        try:
            rehearsed = None if state.lost else self._load(source, write=False)
        except (InputError, ModelError) as error:
            raise type(error)(f"{error} The weights are as they were.") from error
        state.lost = "an update failed as it was written"
        _clear(scheduler, self._keeps_pages)
        fingerprint = self._load(source, write=True)
        if rehearsed not in (None, fingerprint):
            raise ModelError(f"The files in {folder} changed while they were read.")
        scheduler.cache.pages.follow_weights(fingerprint)
        state.lost, state.fingerprint, state.folder = None, fingerprint.hex(), folder

    def _load(self, source: object, write: bool) -> bytes:
        fingerprints = self._ranks.on_all_ranks(self._ranks.load, source, write)
        return hashlib.blake2b(b"".join(fingerprints), digest_size=16).digest()

    def _restore(self, before: ControlState, scheduler: Scheduler) -> None:
        """The weights that this process started with must never pass for an update's."""
        state = self.state
        if before.lost or before.fingerprint:
            state.lost = before.lost or _RESTARTED
        if before.folder and not before.lost:
            try:
                self._change_weights(before.folder, scheduler)
                if state.fingerprint != before.fingerprint:
                    raise ModelError("Its files have changed.")
            except EveryflopError as error:
                state.lost = _RESTARTED
                log.error(f"The last update cannot be read again from {before.folder}. {error}")
        state.paused = before.paused
        if before.asleep:
            self._sleep(int(before.asleep != [_SCHEDULING]), scheduler)
            if awake := [tag for tag in SLEEP_TAGS if tag in state.asleep and tag not in before.asleep]:
                self._wake(awake)


def _clear(scheduler: Scheduler, keep_running: bool = False) -> None:
    if not keep_running:
        scheduler.preempt_all()
    if scheduler.images:
        scheduler.images.forget()
    scheduler.cache.forget_prefixes()
