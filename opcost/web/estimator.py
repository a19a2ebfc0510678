"""Estimates, which are answered in the server's own process while they stay quick."""

from __future__ import annotations

import threading
import time

from opcost.context import open_context
from opcost.models.trees import forget_masks
from opcost.progress import watched_by
from opcost.serving.forward.curves import CurveCache
from opcost.serving.step.table import step_table
from opcost.spec.question import GivenFlags
from opcost.web.answering import reply_to
from opcost.web.forms import Form
from opcost.web.replies import Refusal, Reply

_PATIENCE_S = 1.0
# A person goes back and forth between a few deployments, where a search weighs thousands.
_CACHED_CURVES = 32


class _TooSlowError(Exception):
    pass


class Estimator:
    def __init__(self, predictor: str | None) -> None:
        self._predictor = predictor
        self._lock = threading.Lock()
        self.context = open_context(predictor)
        self.context.curve_cache = CurveCache(self.context.bank, _CACHED_CURVES)
        for entry in self.context.export.entries:  # so that no change of GPU or engine waits for its tables
            self.context.bank.model(entry)

    def reply_to(self, form: Form, flags: GivenFlags) -> Reply | Refusal | None:
        """None if it turns out to need a long simulation."""
        with self._lock:
            ends_at = time.monotonic() + _PATIENCE_S

            def give_up(*_: object) -> None:
                if time.monotonic() > ends_at:
                    raise _TooSlowError

            try:
                with watched_by(give_up):
                    return reply_to(form, flags, self.context, self._predictor)
            except _TooSlowError:
                return None
            finally:  # these two are large, and quickly made again
                forget_masks()
                step_table.cache_clear()
