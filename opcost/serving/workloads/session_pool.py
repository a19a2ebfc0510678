"""Whole sessions to draw from, and traffic that is made of copies of them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from opcost.errors import InputError
from opcost.features.ops.declaration import Floats, Ints
from opcost.serving.workloads.history import REMEMBERED_TURNS, History, remembered
from opcost.serving.workloads.prefixes import Prefix
from opcost.serving.workloads.traffic import Traffic, UsualSession
from opcost.serving.workloads.turns import USUAL_MS_PER_TOKEN, Turns

MAX_LIVE_SESSIONS = 1_000_000
# The sessions' rate is tuned within this factor, in so many steps, until the window holds the requests asked for.
_MOST_TUNING = 3.0
_TUNING_STEPS = 2**18
_SPARE_SESSIONS = 50
# A copy's own strands have its number above these bits of their keys.
_KEY_BITS = 32


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """All the numbers of all these ranges, and for each the range that it is in."""
    owners = np.repeat(np.arange(len(starts)), stops - starts)
    return np.arange(len(owners)) + (stops - np.cumsum(stops - starts))[owners], owners


class SessionPool:
    """The traffic's requests stand session by session, each after those that it waits for."""

    def __init__(self, traffic: Traffic) -> None:
        assert traffic.turns is not None
        self.traffic = traffic
        self._turns = traffic.turns
        self._firsts = np.flatnonzero(np.diff(self._turns.session, prepend=-1))
        self._stops = np.append(self._firsts[1:], len(traffic))
        self._owners = np.repeat(np.arange(len(self._firsts)), self._stops - self._firsts)
        self._shortened: dict[int, SessionPool] = {}

    def within(self, max_tokens: int) -> SessionPool:
        """Without the turns that are longer, unless all are."""
        fits = self.traffic.input_len + self.traffic.output_len <= max_tokens
        if fits.all() or not fits.any():
            return self
        if max_tokens not in self._shortened:
            self._shortened[max_tokens] = SessionPool(self.traffic.take(np.flatnonzero(fits)))
        return self._shortened[max_tokens]

    @cached_property
    def _lead(self) -> tuple[Floats, Floats]:
        """By request: the pauses and the output tokens that come before it, on the longest way there."""
        output_len = self.traffic.output_len.tolist()
        think_ms: list[float] = []
        tokens: list[int] = []

        def end_ms(row: int) -> float:
            return float(think_ms[row] + USUAL_MS_PER_TOKEN * (tokens[row] + output_len[row]))

        for earlier, pause_ms in zip(self._turns.waits_for, self._turns.think_ms.tolist(), strict=True):
            last = max(earlier, key=end_ms, default=None)
            think_ms.append(pause_ms if last is None else think_ms[last] + pause_ms)
            tokens.append(0 if last is None else tokens[last] + output_len[last])
        return np.array(think_ms), np.array(tokens, dtype=float)

    @cached_property
    def common_keys(self) -> frozenset[int]:
        """The strands that several sessions begin with, which their copies share too."""
        users: dict[int, set[int]] = {}
        for owner, prefix in zip(self._owners.tolist(), self.traffic.prefixes, strict=True):
            for key, _ in prefix:
                users.setdefault(key, set()).add(owner)
        return frozenset(key for key, owners in users.items() if len(owners) > 1)

    @cached_property
    def usual_session(self) -> UsualSession:
        think_ms, tokens = self._lead
        return UsualSession(
            requests=len(self.traffic) / len(self._firsts),
            think_ms=float(np.maximum.reduceat(think_ms, self._firsts).mean()),
            awaited_tokens=float(np.maximum.reduceat(tokens + self.traffic.output_len, self._firsts).mean()),
        )

    def _kinds(self, count: int, generator: np.random.Generator) -> Ints:
        """Every session is drawn once before any is drawn again."""
        rounds = np.tile(np.arange(len(self._firsts)), (-(-count // len(self._firsts)), 1))
        return generator.permuted(rounds, axis=1).ravel()[:count]

    def _copied_prefixes(self, rows: Ints, copies: Ints) -> list[Prefix]:
        common = self.common_keys
        prefixes = self.traffic.prefixes
        return [
            tuple([(key if key in common else key + offset, end) for key, end in prefixes[row]])
            for row, offset in zip(rows.tolist(), ((copies + 1) << _KEY_BITS).tolist(), strict=True)
        ]

    def _copied(self, rows: Ints, copies: Ints, arrival_ms: Floats) -> Traffic:
        """A request waits only for requests of its copy that are among these."""
        pairs = list(zip(copies.tolist(), rows.tolist(), strict=True))
        positions = {pair: position for position, pair in enumerate(pairs)}
        waits_for = self._turns.waits_for
        turns = Turns(
            session=copies,
            number=self._turns.number[rows],
            waits_for=[
                tuple(positions[copy, each] for each in waits_for[row] if (copy, each) in positions)
                for copy, row in pairs
            ],
            think_ms=self._turns.think_ms[rows],
        )
        if self._turns.names:
            kinds = np.zeros(copies.max(initial=0) + 1, dtype=np.int64)
            kinds[copies] = self._turns.session[rows]
            turns = replace(turns, names=[self._turns.names[kind] for kind in kinds.tolist()])
        return Traffic(
            arrival_ms=arrival_ms,
            input_len=self.traffic.input_len[rows],
            output_len=self.traffic.output_len[rows],
            prefixes=self._copied_prefixes(rows, copies),
            turns=turns.opening_on_time(),
            notes=self.traffic.notes,
        )

    def whole(self, requests: int, starts_ms: Callable[[int], Floats], generator: np.random.Generator) -> Traffic:
        """Sessions from their first turn, until there are so many requests. `starts_ms` times a count of them."""
        size = len(self._firsts)
        kinds = self._kinds(-(-requests // len(self.traffic)) * size, generator)
        kinds = kinds[: np.searchsorted(np.cumsum((self._stops - self._firsts)[kinds]), requests) + 1]
        rows, copies = (each[:requests] for each in _ranges(self._firsts[kinds], self._stops[kinds]))
        return self._copied(rows, copies, starts_ms(len(kinds))[copies])

    def at_rate(
        self,
        requests: int,
        rate_per_s: float,
        gaps: Callable[[int], Floats],
        ms_per_token: float,
        generator: np.random.Generator,
    ) -> Traffic:
        """A window on sessions that have long been starting. `gaps` draws those between starts, with a mean of 1."""
        timetable = _Timetable(self, ms_per_token)
        window_ms = 1000 * requests / rate_per_s
        gap_ms = 1000 * self.usual_session.requests / rate_per_s
        # What ended more than the longest pause ago has pushed no live session out of a cache.
        past_ms = float(timetable.duration_ms.max() + self._turns.think_ms.max())
        if past_ms / gap_ms > MAX_LIVE_SESSIONS:
            raise InputError(
                f"at this rate, sessions so long overlap by {past_ms / gap_ms:,.0f}; the limit is"
                f" {MAX_LIVE_SESSIONS:,}. Simulate fewer replicas, with their share of the rate."
            )
        count = math.ceil(_MOST_TUNING * (past_ms + window_ms) / gap_ms) + _SPARE_SESSIONS
        kinds = self._kinds(count, generator)
        ago_ms = gap_ms * np.cumsum(gaps(count))

        def starts_ms(step: int) -> Floats:
            starts = window_ms - ago_ms / _MOST_TUNING ** (2 * step / _TUNING_STEPS - 1)
            return np.asarray(starts[starts > -past_ms])

        def is_enough(step: int) -> bool:
            starts = starts_ms(step)
            first, stop = timetable.window(kinds[: len(starts)], starts, window_ms)
            return bool(np.sum(stop - first) >= requests)

        starts = starts_ms(bisect_left(range(_TUNING_STEPS), True, key=is_enough))
        traffic = self._window(timetable, kinds[: len(starts)], starts, window_ms)
        if len(traffic) > requests:
            traffic = traffic.take(np.arange(requests))
        if len(traffic) == requests and traffic.arrival_ms[-1] > 0:
            traffic = replace(traffic, arrival_ms=traffic.arrival_ms * (window_ms / traffic.arrival_ms[-1]))
        return traffic

    def for_clients(self, requests: int, clients: int, ms_per_token: float, generator: np.random.Generator) -> Traffic:
        """A window on clients that each go from one session to the next, and have long done so."""
        if clients > MAX_LIVE_SESSIONS:
            raise InputError(f"concurrency is {clients:,}; the limit is {MAX_LIVE_SESSIONS:,} live sessions.")
        timetable = _Timetable(self, ms_per_token)
        duration_ms = timetable.duration_ms
        window_ms = requests / clients * duration_ms.mean() / self.usual_session.requests
        each = math.ceil(_MOST_TUNING * window_ms / duration_ms.mean()) + 2
        kinds = self._kinds(clients * each, generator).reshape(clients, each)
        # The window opens on the clients at evenly spread moments of the pool's whole time.
        ends_ms = np.cumsum(duration_ms)
        moments_ms = (np.arange(clients) + generator.random(clients)) / clients * ends_ms[-1]
        kinds[:, 0] = np.searchsorted(ends_ms, moments_ms)
        left_ms = ends_ms[kinds[:, 0]] - moments_ms - duration_ms[kinds[:, 0]]
        starts_ms = np.cumsum(duration_ms[kinds], axis=1) - duration_ms[kinds] + left_ms[:, None]
        traffic = self._window(timetable, kinds.ravel(), starts_ms.ravel(), window_ms)
        assert traffic.turns is not None
        waits_for = list(traffic.turns.waits_for)
        last_of_session = {copy: row for row, copy in enumerate(traffic.turns.session.tolist())}
        for row in np.flatnonzero(~traffic.turns.waits & (traffic.turns.session % each > 0)).tolist():
            if (before := last_of_session.get(int(traffic.turns.session[row]) - 1)) is not None:
                waits_for[row] = (before,)
        return replace(traffic, turns=replace(traffic.turns, waits_for=waits_for))

    def _window(self, timetable: _Timetable, kinds: Ints, starts_ms: Floats, window_ms: float) -> Traffic:
        def requests(first: Ints, stop: Ints) -> tuple[Ints, Ints, Floats]:
            places, copies = _ranges(first, stop)
            rows = timetable.order[places]
            sent_ms = starts_ms[copies] + timetable.sent_ms[rows]
            order = np.argsort(sent_ms, kind="stable")
            return rows[order], copies[order], sent_ms[order]

        first, stop = timetable.window(kinds, starts_ms, window_ms)
        ended_ms = starts_ms + timetable.duration_ms[kinds]
        turns = np.select([ended_ms > -window_ms, ended_ms > -self._turns.think_ms.max()], [REMEMBERED_TURNS, 1])
        rows, copies, _ = requests(np.maximum(first - turns, self._firsts[kinds]), first)
        kept = remembered(copies)
        history = History(
            input_len=self.traffic.input_len[rows[kept]],
            output_len=self.traffic.output_len[rows[kept]],
            prefixes=self._copied_prefixes(rows[kept], copies[kept]),
            session=copies[kept],
        )
        traffic = self._copied(*requests(first, stop))
        arrival_ms = np.maximum(traffic.arrival_ms, 0.0)
        return replace(traffic, arrival_ms=arrival_ms, history=history, usual_session=self.usual_session)


class _Timetable:
    """When a pool's requests would be sent, from their session's start, if every answer came at one pace."""

    def __init__(self, pool: SessionPool, ms_per_token: float) -> None:
        think_ms, tokens = pool._lead
        self.sent_ms = think_ms + ms_per_token * tokens
        self.duration_ms = np.maximum.reduceat(self.sent_ms + ms_per_token * pool.traffic.output_len, pool._firsts)
        self.order = np.lexsort((self.sent_ms, pool._owners))
        # The sessions lie end to end on one line, so that one search finds a moment in any of them.
        self._span_ms = float(self.duration_ms.max())
        self._line_ms = self.sent_ms[self.order] + 2 * self._span_ms * pool._owners

    def window(self, kinds: Ints, starts_ms: Floats, window_ms: float) -> tuple[Ints, Ints]:
        """For sessions that start at these times: the places in `order` of what they send from 0 to `window_ms`."""
        first, stop = (
            np.searchsorted(self._line_ms, 2 * self._span_ms * kinds + np.clip(ms - starts_ms, -1e-3, self._span_ms))
            for ms in (0.0, window_ms)
        )
        return first, stop
