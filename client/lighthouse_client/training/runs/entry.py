"""A replica's way into a run. Its rank 0 looks at the folder and asks the lighthouse, before the job hears of it."""

import contextlib
import json
import os
import secrets
import time
from typing import Any, NamedTuple

from lighthouse_client import settings
from lighthouse_client.client import LighthouseClient
from lighthouse_client.connection import logger, pause_s
from lighthouse_client.contact import call_patiently
from lighthouse_client.errors import ConfigurationError
from lighthouse_client.training.checkpoints import catalog
from lighthouse_client.training.checkpoints.memory.tier import Snapshots
from lighthouse_client.training.checkpoints.reading import run_of
from lighthouse_client.training.checkpoints.saves import Checkpoints
from lighthouse_client.training.checkpoints.shares import DamagedCheckpoint
from lighthouse_client.training.checkpoints.storage import open_directory
from lighthouse_client.training.data.chance import seed_for
from lighthouse_client.training.errors import StateError
from lighthouse_client.training.runs.admission import Begins, Job, Record, Saved, admit, check_resume
from lighthouse_client.training.runs.lease import Lease
from lighthouse_client.training.runs.recipe import Recipe
from lighthouse_client.training.runs.sequence import Slot

_SETTLING_S = 10.0  # For replicas that have finished to leave, or for one that has just begun a run to call in.
_GO_ON = ("", "same", "edited")
_START = ".started-anew"  # Which saves belong to earlier runs, and the one that this run has started from, if any.


class Entered(NamedTuple):
    record: Record
    running: bool
    """Other replicas are training."""
    start: str | None
    """The save that the script has named, unless the run has gone on from it since."""
    may_edit: bool


class Entry:
    def __init__(
        self, client: LighthouseClient, saves: Checkpoints | None, snapshots: Snapshots, slot: Slot, resume: object
    ) -> None:
        if not isinstance(resume, str | os.PathLike | None):
            raise ConfigurationError(f'resume must be "same", "edited", "never" or a save, not {resume!r}')
        self._client, self._saves, self._snapshots, self._slot = client, saves, snapshots, slot
        given, flag = os.fspath(resume or "").strip(), settings.setting(None, settings.RESUME_VARIABLE) or ""
        if given != flag and not {given, flag} & {*_GO_ON}:
            raise ConfigurationError(f"the script passes resume={given!r}, and the launcher --resume {flag}: drop one")
        # Whichever gives up more of the earlier run.
        self._resume = max(given, flag, "same", key=lambda each: _GO_ON.index(each) if each in _GO_ON else len(_GO_ON))
        self._is_given = self._resume == given
        self.launch = settings.setting(None, settings.LAUNCH_VARIABLE)
        # Each lighthouse that serves one launch alone has a job called "local".
        owner = f"{client.job} {self.launch if os.environ.get(settings.OWN_SERVICE_VARIABLE) else ''}"
        self._lease = saves and Lease(saves.directory, client.job, owner)
        self._marker = f".launch-{seed_for(self.launch, self._resume, slot.after, slot.attempt):016x}"

    def enter(self, recipe: Recipe, first_step: int, timeout_s: float) -> Entered:
        """Raises ConfigurationError if this script has no place in the job or in its folder."""
        deadline, failures = time.monotonic() + timeout_s, 0
        while True:
            try:
                return self._enter(recipe, first_step, timeout_s)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise
                logger.warning("could not list the checkpoints, and will try again: %s", error)
                time.sleep(pause_s(failures := failures + 1))

    def close(self) -> None:
        if self._lease:
            self._lease.close()

    def _enter(self, recipe: Recipe, first_step: int, timeout_s: float) -> Entered:
        saves, lease = self._saves, self._lease
        answer = call_patiently(self._client, "POST", "/run", {}, "revision", timeout_s)
        if lease:
            lease.check_free()
        has_begun = bool(self.launch and self._read(self._marker))  # This launch has started the run anew already.
        void_up_to, start = self._read(_START) or (0, None)
        saved, run = self._newest_save(void_up_to)
        named = None if has_begun and saved else self._named_save(recipe)
        wish = "same" if has_begun else self._wish(named, run)
        is_to_begin = wish == "anew"
        if is_to_begin and first_step and answer["running"] and not named:
            # A script that loads its framework's latest checkpoint does so on a machine that replaces another, too.
            logger.warning("the job is running, so this replica joins it, and does not start from step %d", first_step)
            wish = "same"
        start = named if named or wish == "anew" else start
        launch = f"{self.launch} {self._slot.attempt}" if self.launch else secrets.token_hex(8)
        # Heartbeats tell a lighthouse that has lost its store of the job's progress, but not of its run.
        is_forgotten = answer["has_progress"] and not answer["text"] and wish != "anew"
        run_id = (is_forgotten and self._snapshots.last_run()) or secrets.token_hex(8)
        own = Record(run_id, recipe, str(saves.directory) if saves else None, launch, has_begun, void_up_to)
        record, running = self._settle(own, wish, saved, answer, timeout_s)
        is_void = saved is not None and saved.quorum_id <= record.void_up_to
        self._snapshots.disregard_up_to(record.void_up_to)
        if saves and lease:
            lease.take(record.id)
            saves.disregard_up_to(record.void_up_to)
            if saved and is_void:
                logger.warning("the run has started anew, so %s and older saves are left unused", saved.path)
            if is_void or (wish == "anew" and not saved):  # The next launch may come before this one's first save.
                start = named
                self._write(_START, [record.void_up_to, start and str(open_directory(start))])
            if is_to_begin and self.launch:
                self._write(self._marker, True)
        if has_begun and saved and saved.is_result:
            logger.warning(
                "this launch has started the run anew once already. For another, set a new LIGHTHOUSE_LAUNCH"
            )
        return Entered(record, running, None if saved and not is_void else start, self._resume == "edited")

    def _settle(
        self, own: Record, wish: Begins, saved: Saved | None, answer: dict[str, Any], timeout_s: float
    ) -> tuple[Record, bool]:
        """Of replicas that start together, one begins the run, and the others then find it."""
        deadline = time.monotonic() + _SETTLING_S
        while True:
            job, call = self._job(answer), {}
            try:
                record, begins = admit(own, wish, saved, job, self._lease.is_held_for if self._lease else bool)
            except ConfigurationError:
                if answer["running"] or not job.occupied or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
            else:
                if begins is None:
                    return record, answer["running"]
                call = {"text": json.dumps(record._asdict()), "revision": answer["revision"], "begins": begins}
                call["last_quorum_id"] = record.void_up_to
            answer = call_patiently(self._client, "POST", "/run", call, "revision", timeout_s)

    def _job(self, answer: dict[str, Any]) -> Job:
        try:
            stored = answer["text"] and json.loads(answer["text"])
            record = stored and Record(*(stored[name] for name in Record._fields))
        except (ValueError, LookupError, TypeError):
            raise ConfigurationError(f"job {self._client.job} has a run that no Replica has begun") from None
        return Job(self._client.job, record, answer["occupied"], answer["has_progress"], answer["void_up_to"])

    def _wish(self, start: str | None, run: dict[str, Any]) -> Begins:
        if start or self._resume == "never":
            return "anew"
        if self._slot.after and run.get("after") not in (None, self._slot.after):
            logger.warning("the script's run before this one has a new result, so this one starts anew")
            return "anew"
        return "edited" if self._resume == "edited" else "same"

    def _newest_save(self, void_up_to: int) -> tuple[Saved | None, dict[str, Any]]:
        if self._saves is None:
            return None, {}
        self._saves.disregard_up_to(void_up_to)
        if (found := self._saves.newest_with_run()) is None:
            return None, {}
        checkpoint, run = found
        path, recipe = self._saves.directory / checkpoint.name, json.loads(run.get("recipe", "null"))
        return Saved(path, checkpoint.step, checkpoint.quorum_id, run.get("id"), recipe, checkpoint.is_result), run

    def _named_save(self, recipe: Recipe) -> str | None:
        if self._resume in settings.RESUME_MODES:
            return None
        try:
            directory, (checkpoint, *_) = catalog.whole_saves(self._resume)
            run, path = run_of(directory, checkpoint), directory / checkpoint.name
        except ConfigurationError as error:
            raise ConfigurationError(f'resume takes "same", "edited", "never" or a save: {error}') from None
        except DamagedCheckpoint as error:
            raise StateError(f"the save to resume from is damaged: {error}") from None
        # The launcher's flag is for the whole script.
        if not self._is_given and (ordinal := run.get("ordinal", 1)) != self._slot.ordinal:
            if ordinal > self._slot.ordinal:
                logger.warning("%s is a save of the script's run %d, so only that run starts from it", path, ordinal)
            return None
        check_resume(json.loads(run.get("recipe", "{}")) or recipe, recipe, "edited", f"the save {path}", "")
        given = self._resume.rstrip("/")  # `path` lacks a URL's credentials.
        return given if given.endswith(checkpoint.name) else f"{given}/{checkpoint.name}"

    def _read(self, name: str) -> Any:
        """These files outlive a lighthouse that has forgotten the job."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return self._saves and json.loads(self._saves.directory.read(name))
        return None

    def _write(self, name: str, value: object) -> None:
        assert self._saves is not None
        with contextlib.suppress(OSError):  # A machine whose disk is full can still train.
            self._saves.directory.write(name, [json.dumps(value).encode()])
