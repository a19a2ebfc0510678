"""Long work, each in a process of its own: it can use every core, be ended at once, and gives its memory back."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
import uuid
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from opcost.context import open_context
from opcost.progress import watched_by
from opcost.spec.question import GivenFlags
from opcost.web.answering import reply_to
from opcost.web.asking import RefusedError
from opcost.web.forms import FORMS, Form
from opcost.web.replies import Job, Progress, Refusal, Reply

MAX_RUNNING_JOBS = 2
MAX_JOB_MINUTES = 15
KEPT_JOBS = 20
# Estimates go first.
_NICENESS = 15
_TOO_LONG = f"it was ended after the limit of {MAX_JOB_MINUTES} minutes. Pin some choices, or use the command line."
_DIED = "it ended without an answer, as when memory runs out. The server's log may say why."


def _work(form_name: str, flags: GivenFlags, predictor: str | None, pipe: Connection) -> None:
    if sys.platform != "win32":
        os.setpgrp()  # so that the workers that a search forks end with it
        os.nice(_NICENESS)
    own_id = os.getpid()

    def report(title: str, done: int, total: int, text: str) -> None:
        if os.getpid() == own_id:
            pipe.send(Progress(text=f"{title}: {text}", share=done / total))

    with watched_by(report):
        pipe.send(reply_to(FORMS[form_name], flags, open_context(predictor), predictor))


def _kill(process: BaseProcess) -> None:
    process.kill()
    if sys.platform != "win32" and process.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


class Jobs:
    def __init__(self, predictor: str | None) -> None:
        self._predictor = predictor
        self._jobs: dict[str, Job] = {}
        self._running: dict[str, BaseProcess] = {}
        self._lock = threading.Lock()

    def start(self, form: Form, flags: GivenFlags) -> Job:
        with self._lock:
            if len(self._running) >= MAX_RUNNING_JOBS:
                message = f"{MAX_RUNNING_JOBS} jobs are running, which is the limit. Wait for one, or cancel it."
                raise RefusedError(message, status=429)
            spawning = multiprocessing.get_context("spawn")
            reader, writer = spawning.Pipe(duplex=False)
            process = spawning.Process(target=_work, args=(form.name, flags, self._predictor, writer))
            process.start()
            writer.close()
            job = Job(id=uuid.uuid4().hex)
            self._jobs[job.id], self._running[job.id] = job, process
            for old in [each for each in self._jobs if each not in self._running][:-KEPT_JOBS]:
                del self._jobs[old]
        threading.Thread(target=self._follow, args=(job, process, reader), daemon=True).start()
        return job

    def _follow(self, job: Job, process: BaseProcess, pipe: Connection) -> None:
        ends_at = time.monotonic() + 60 * MAX_JOB_MINUTES
        outcome: Reply | Refusal = Refusal(message=_TOO_LONG)
        try:
            while (left_s := ends_at - time.monotonic()) > 0 and pipe.poll(left_s):
                if not isinstance(message := pipe.recv(), Progress):
                    outcome = message
                    break
                job.progress = message
        except (EOFError, OSError):
            outcome = Refusal(message=_DIED)
        self._end(job, outcome)
        pipe.close()
        process.join()

    def _end(self, job: Job, outcome: Reply | Refusal | None) -> None:
        """Whichever comes first ends it: its outcome, or None for a cancellation."""
        with self._lock:
            if not (process := self._running.pop(job.id, None)):
                return
            _kill(process)
            job.progress = None
            if isinstance(outcome, Reply):
                job.reply, job.state = outcome, "answered"
            else:
                job.refusal, job.state = outcome, "refused" if outcome else "cancelled"

    def get(self, job_id: str) -> Job:
        if job := self._jobs.get(job_id):
            return job
        raise RefusedError(f"there is no such job. The server keeps the last {KEPT_JOBS}.", status=404)

    def cancel(self, job_id: str) -> Job:
        job = self.get(job_id)
        self._end(job, None)
        return job

    def cancel_all(self) -> None:
        for job_id in list(self._running):
            self.cancel(job_id)
