"""Clients and routers written the plain way, around plain engines."""

import math
import random
from itertools import pairwise

from plain_engine import PlainEngine, PlainRequest, blocks_of, leading, touched

from opcost.serving.simulate.routers import LlmD, PrefixTree


class PlainFleet:
    def __init__(self, policy, spec, traffic):
        self.router, self.traffic, self.random = spec.router, traffic, random.Random(spec.router_settings.seed)
        self.engines = [PlainEngine(policy, spec.worker) for _ in range(spec.replicas)]
        self.requests = [self.request(row, spec.worker.limits.cache.block_tokens) for row in range(len(traffic))]
        self.in_turn = list(self.engines)
        self.index = {engine: [] for engine in self.engines}
        self.pending, self.sent_ms, self.ended_ms = {}, {}, {}

    def request(self, row, block_tokens):
        lengths = int(self.traffic.input_len[row]), int(self.traffic.output_len[row])
        return PlainRequest(row, 0.0, *lengths, blocks_of(self.traffic.prefixes[row], block_tokens))

    def prompt_blocks(self, request, block_tokens):
        return self.request(request.index, block_tokens).blocks(request.prompt // block_tokens)

    def pending_on(self, engine):
        return sum(self.pending[each.index] for each in engine.requests if not each.generated)

    def by_prefix_tree(self, request):
        tokens = self.prompt_blocks(request, 1)
        loads = [len(engine.requests) for engine in self.engines]
        engine = max(self.engines, key=lambda each: leading(tokens, self.index[each]))
        is_unbalanced = max(loads) - min(loads) > PrefixTree.MOST_GAP and max(loads) > 1.5 * min(loads)
        if is_unbalanced or leading(tokens, self.index[engine]) <= 0.3 * request.prompt:
            engine = min(self.engines, key=lambda each: (len(each.requests), len(self.index[each])))
        self.index[engine] = {*self.index[engine], *tokens}
        return engine

    def by_llm_d(self, request):
        blocks = self.prompt_blocks(request, LlmD.BLOCK_TOKENS)
        matches = {engine: leading(blocks, self.index[engine]) for engine in self.engines}
        holders = [engine for engine in self.engines if blocks and matches[engine] >= 0.8 * len(blocks)]
        lag = min(map(self.pending_on, holders), default=math.inf) - min(map(self.pending_on, self.engines))
        new = {engine: request.prompt - LlmD.BLOCK_TOKENS * match for engine, match in matches.items()}
        kept = self.engines if lag > LlmD.MOST_LAG_TOKENS else holders
        engine = min(kept, key=lambda each: (self.pending_on(each) + new[each], self.in_turn.index(each)))
        self.pending[request.index] = new[engine]
        self.in_turn = self.in_turn if engine in holders else touched(self.in_turn, [engine])
        self.index[engine] = touched(self.index[engine], blocks)[-LlmD.INDEXED_TOKENS // LlmD.BLOCK_TOKENS :]
        return engine

    def by_dynamo(self, request):
        hits = {engine: engine.hits(request) for engine in self.engines}
        new = {engine: request.prompt - gpu - 0.75 * max(host - gpu, 0) for engine, (gpu, host) in hits.items()}
        costs = {}
        for engine in self.engines:
            held = engine.held_blocks()
            shared = len(held) - len(set(held)) + leading(engine.would_hold(request, request.prompt), held)
            in_flight = sum(each.prompt for each in engine.requests) - shared * engine.block_tokens
            costs[engine] = self.pending_on(engine) + new[engine] + in_flight
        engine = self.random.choice([engine for engine, cost in costs.items() if cost == min(costs.values())])
        self.pending[request.index] = new[engine]
        return engine

    def by_least_loaded(self, request):
        engine = min(self.in_turn, key=lambda each: len(each.requests))
        if self.traffic.prefixes[request.index]:
            self.in_turn = touched(self.in_turn, [engine])
        return engine

    def by_round_robin(self, request):
        return self.engines[len(self.sent_ms) % len(self.engines)]

    def by_random(self, request):
        return self.random.choice(self.engines)

    def opened_ms(self, session):
        """With clients, a session waits until enough earlier ones have ended."""
        sessions = self.traffic.turns.session.tolist()
        place = list(dict.fromkeys(sessions)).index(session) - (self.traffic.clients or len(sessions))
        ends_ms = dict.fromkeys(sessions, 0.0)
        for row, each in enumerate(sessions):
            ends_ms[each] = max(ends_ms[each], self.ended_ms.get(row, math.inf))
        return 0.0 if place < 0 else sorted(ends_ms.values())[place]

    def due_ms(self, row):
        arrival_ms, turns = self.traffic.arrival_ms[row], self.traffic.turns
        if not turns:
            return arrival_ms
        if not turns.waits_for[row]:
            return max(arrival_ms, self.opened_ms(turns.session[row]) + turns.think_ms[row])
        answered_ms = max(self.ended_ms.get(each, math.inf) for each in turns.waits_for[row])
        return max(answered_ms, arrival_ms) if math.isnan(turns.think_ms[row]) else answered_ms + turns.think_ms[row]

    def next_send(self):
        unsent = (row for row in range(len(self.requests)) if row not in self.sent_ms)
        return min(((self.due_ms(row), row) for row in unsent), default=(math.inf, None))

    def run(self):
        send_ms, row = self.next_send()
        while len(self.ended_ms) < len(self.requests):
            engine = min(self.engines, key=lambda each: each.end_ms)
            if send_ms <= (now_ms := engine.end_ms):
                request = self.requests[row]
                request.arrival_ms = send_ms
                getattr(self, f"by_{self.router}".replace("-", "_"))(request).submit(request)
                self.sent_ms[row] = send_ms
            elif ended := engine.advance():
                self.ended_ms |= {request.index: now_ms for request in ended}
            else:
                continue
            send_ms, row = self.next_send()
        return self

    def total(self, name):
        return sum(getattr(engine, name) for engine in self.engines)

    @property
    def gaps_ms(self):
        return [later - earlier for request in self.requests for earlier, later in pairwise(request.emitted_ms)]
