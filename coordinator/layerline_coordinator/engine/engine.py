"""Drives the scheduler of one model over whichever ring there is, and holds requests while there is none."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean

from layerline.errors import SHARD_LOST, LayerlineError, Problem
from layerline.protocol.coordinator_state import StageTiming
from layerline.protocol.plan import Sizing
from layerline.protocol.proto.layerline_pb2 import Generation, Step, StepResult
from layerline_coordinator.engine.grammar_masks import MaskNeed, StructuredOutputManager
from layerline_coordinator.engine.hold_timer import HoldTimer
from layerline_coordinator.engine.request_handle import OutputQueue, RequestHandle
from layerline_coordinator.engine.state import ENGINE_TRANSITIONS, EngineState, check_transition
from layerline_coordinator.engine.step_tracing import TracedStep
from layerline_coordinator.scheduler.scheduler import Outcome, Scheduler
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.telemetry.metrics import QUEUE_SECONDS, TOKEN_SECONDS
from layerline_coordinator.telemetry.request_trace import RequestTrace

_TIMED_STEPS = 100
# For which the next step waits for masks. Without them it would leave their sequences a step behind.
_MASK_WAIT_SECONDS = 0.003
# A short limit on waiting must not make a slow step, or an export's slow reader, look like a stall.
_MIN_STALL_SECONDS = 60.0


class Engine:
    def __init__(self, scheduler: Scheduler, hold_seconds: float, guidance: StructuredOutputManager) -> None:
        self.scheduler = scheduler
        self.hold_seconds = hold_seconds
        self.handles: dict[Sequence, RequestHandle] = {}
        self.num_connections = 0
        self.stage_steps: Counter[int] = Counter()  # of this ring, by stage
        self.stage_seconds: defaultdict[int, float] = defaultdict(float)
        scheduler.report_admissions(lambda sequence: QUEUE_SECONDS.observe(_now() - sequence.waiting_since))
        self._guidance = guidance
        self._advising: set[asyncio.Task[None]] = set()
        self._state = EngineState.HOLDING
        self._last_outage = Problem(reason="Loading", message="the shards are loading their layers")
        self._send: Callable[[Step], None] = lambda step: None
        self._epoch = 0
        self._sent_at: dict[int, float] = {}
        self._tracing = False  # until a traced request comes, steps are not looked through for one
        self._traced: dict[int, TracedStep] = {}
        self._admitting, self._admitting_anyway = True, False
        self._progressed = asyncio.Event()
        self._progressed_at = _now()
        self._hold_timer = HoldTimer(self._on_hold_expired)
        self._timings: deque[list[float]] = deque(maxlen=_TIMED_STEPS)
        self._timed_steps = 0
        self._hold_timer.start(hold_seconds)

    @property
    def state(self) -> EngineState:
        return self._state

    @property
    def serving(self) -> bool:
        """Whether the engine has a pipeline, although it may be paused."""
        return self._state is EngineState.SERVING or self._state is EngineState.PAUSED

    @property
    def outage(self) -> Problem | None:
        """Why the engine has no pipeline, or None if it has one."""
        return None if self.serving else self._last_outage

    @property
    def drained(self) -> bool:
        """Whether all that is left could as well start again."""
        working = self.serving and self.scheduler.running
        return not (working or any(sequence.begun for sequence in self.handles))

    @property
    def stall_seconds(self) -> float:
        """How long running requests may make no progress while something waits for them to end."""
        return max(self.hold_seconds, _MIN_STALL_SECONDS)

    def submit(
        self, request: Generation, inbox: OutputQueue | None = None, trace: RequestTrace | None = None
    ) -> RequestHandle:
        return self.enter(Sequence.of(request, trace), RequestHandle(inbox))

    def enter(self, sequence: Sequence, ticket: RequestHandle) -> RequestHandle:
        if self._hold_timer.expired:
            raise self._unavailable()
        if self.drained:
            self.note_progress()
        ticket.on_close = lambda: self._cancel(sequence)
        ticket.on_pin = lambda: setattr(sequence, "begun", True)
        self.handles[sequence], sequence.waiting_since = ticket, _now()
        self.scheduler.add(sequence)
        if sequence.trace:
            self._tracing = True
            sequence.trace.enqueue()
            self._trace_hold([sequence])
        self._guide([sequence])
        if not self.serving:
            self._hold_timer.start(self.hold_seconds)
        # Soon, not now, so that requests which arrive together share a step.
        asyncio.get_running_loop().call_soon(self._pump)
        return ticket

    def configure(self, sizing: Sizing, stages: int) -> None:
        outcomes = self.scheduler.configure(sizing, stages, sending=self._state is EngineState.SERVING)
        self._pump()
        self._deliver(outcomes)

    def connect(self, send: Callable[[Step], None], epoch: int) -> None:
        self._set_state(EngineState.SERVING)
        self._hold_timer.stop()
        self._send, self._epoch = send, epoch
        self.num_connections += 1
        self.note_progress()
        self.stage_steps.clear()
        self.stage_seconds.clear()
        self._timings.clear()
        self._timed_steps = 0
        self._trace_hold(self.handles)
        self._pump()

    def disconnect(self, why: Problem) -> None:
        if self.serving:
            self._set_state(EngineState.HOLDING)
        self._last_outage = why
        self.scheduler.abort_in_flight()
        self._sent_at.clear()
        self._traced.clear()
        self._trace_hold(self.handles)
        self._progressed.set()
        if self.handles or self._state is not EngineState.IDLE:
            self._hold_timer.start(self.hold_seconds)

    def explain_outage(self, why: Problem) -> None:
        """Replaces the reason that is given for the present outage."""
        self._last_outage = why

    def restart_hold_timer(self) -> None:
        """The ring is on its way, so the limit on waiting starts again."""
        if not self.serving:
            self._hold_timer.stop()
            self._hold_timer.start(self.hold_seconds)

    def become_idle(self) -> None:
        """Having no ring is intended, so the limit on waiting counts from the next request."""
        self._set_state(EngineState.IDLE)
        if not self.handles:
            self._hold_timer.stop()

    def pause(self, paused: bool) -> None:
        if self.serving:
            self._set_state(EngineState.PAUSED if paused else EngineState.SERVING)
        self._trace_hold(self.handles)
        self._pump()

    def admit(self, admitting: bool) -> None:
        self._admitting = admitting
        self.scheduler.admitting = admitting or self._admitting_anyway
        self._pump()

    @contextmanager
    def force_admission(self) -> Iterator[None]:
        """Lets new requests run for a while, whatever `admit` was told."""
        try:
            self._admitting_anyway = True
            self.admit(self._admitting)
            yield
        finally:
            self._admitting_anyway = False
            self.admit(self._admitting)

    def note_progress(self) -> None:
        self._progressed_at = _now()

    def fail_stalled(self) -> None:
        """Fails the running requests if none has made progress for `stall_seconds`.

        Call it now and then while something waits for them to end.
        """
        if self.drained:
            self.note_progress()
        elif _now() - self._progressed_at >= self.stall_seconds:
            message = f"this answer made no progress for {self.stall_seconds:g} s while its end was awaited"
            stalled = [s for s in self.handles if s.begun or (s.pages and self.serving)]
            self._fail(stalled, LayerlineError("DrainLimit", message))
            self.note_progress()

    async def import_rows(self, sequence: Sequence, layer: int, positions: range, data: bytes) -> None:
        """Has the shards store imported KV in the sequence's pages, unless it loses those first."""
        self.scheduler.import_rows(sequence, layer, positions, data)
        self._pump()
        await self.wait_until(lambda: not self.scheduler.pending_imports)
        await self.wait_for_steps()

    async def wait_for_steps(self) -> None:
        """Waits for the steps that are in flight now."""
        steps = set(self.scheduler.in_flight)
        await self.wait_until(lambda: steps.isdisjoint(self.scheduler.in_flight))

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while self.serving and not condition():
            self._progressed.clear()
            await self._progressed.wait()
        self.raise_any_outage()

    def raise_any_outage(self) -> None:
        if outage := self.outage:
            raise LayerlineError(SHARD_LOST, outage.message)

    def complete(self, result: StepResult) -> None:
        if traced := self._traced.pop(result.id, None):
            traced.complete(result.stage_seconds)
        outcomes = self.scheduler.complete(result, _now() - self._sent_at.pop(result.id))
        if self._guide([sequence for sequence, _ in outcomes if sequence.grammar_state]):
            asyncio.get_running_loop().call_later(_MASK_WAIT_SECONDS, self._pump)
        else:
            self._pump()  # the shards first: they are idle until they get the next step
        self._deliver(outcomes)
        self._measure(result, outcomes)
        if any(isinstance(item, list) for _, item in outcomes):  # so it went through every stage
            self._timings.append(list(result.layer_seconds))
            self._timed_steps += 1
        self.note_progress()
        self._progressed.set()

    def fail_step(self, result: StepResult) -> None:
        self._deliver(self.scheduler.fail_step(result))

    def timings(self) -> list[StageTiming]:
        return [
            StageTiming(samples=self._timed_steps, seconds_per_layer=fmean(seconds))
            for seconds in zip(*self._timings, strict=True)
        ]

    def take_all(self) -> list[tuple[Sequence, RequestHandle]]:
        taken, self.handles = list(self.handles.items()), {}
        for sequence, _ in taken:
            self.scheduler.remove(sequence)
            if sequence.trace:
                sequence.trace.dequeue()
                sequence.trace.resume()
        self._guidance.forget(sequence for sequence, _ in taken)
        return taken

    def fail_all(self, error: LayerlineError) -> None:
        for _, ticket in self.take_all():
            ticket.put(error)

    def fail_begun(self, error: LayerlineError) -> None:
        self._fail([sequence for sequence in self.handles if sequence.begun], error)

    def fail_parked(self, error: LayerlineError) -> None:
        self._fail([sequence for sequence in self.handles if sequence.parked], error)

    def fail_unbegun(self, error: LayerlineError) -> None:
        self._fail([sequence for sequence in self.scheduler.waiting if not sequence.begun], error)

    def _set_state(self, state: EngineState) -> None:
        check_transition(ENGINE_TRANSITIONS, self._state, state)
        self._state = state

    def _fail(self, sequences: Iterable[Sequence], error: LayerlineError) -> None:
        for sequence in sequences:
            self.handles[sequence].put(error)
            self._cancel(sequence)

    def _cancel(self, sequence: Sequence) -> None:
        if self.handles.pop(sequence, None):
            self.scheduler.remove(sequence)
            self._guidance.forget([sequence])
            self._pump()
            self._progressed.set()

    def _guide(self, sequences: list[Sequence]) -> bool:
        """Whether any now waits for its masks."""
        needs = [
            MaskNeed(s, s.grammar_state, *self.scheduler.propose_for_masks(s))
            for s in sequences
            if s.grammar_state and not s.done
        ]
        if needs:
            task = asyncio.create_task(self._advise(needs))
            self._advising.add(task)
            task.add_done_callback(self._advising.remove)
        return bool(needs)

    async def _advise(self, needs: list[MaskNeed]) -> None:
        for sequence, error in await self._guidance.compute_masks(needs):
            self._fail([sequence] if sequence in self.handles else [], error)
        self._pump()

    def _pump(self) -> None:
        while self._state is EngineState.SERVING and (step := self.scheduler.next_step()):
            step.epoch = self._epoch
            self._sent_at[step.id] = _now()
            if self._tracing:
                self._traced[step.id] = TracedStep(self.scheduler.in_flight[step.id])
            self._send(step)

    def _deliver(self, outcomes: Iterable[Outcome]) -> None:
        for sequence, outcome in outcomes:
            ticket = self.handles.pop(sequence) if sequence.done else self.handles[sequence]
            if sequence.done:
                self._guidance.forget([sequence])
            for item in outcome if isinstance(outcome, list) else (outcome,):
                ticket.put(item)

    def _measure(self, result: StepResult, outcomes: Iterable[Outcome]) -> None:
        now = _now()
        for stage, seconds in enumerate(result.stage_seconds):
            self.stage_steps[stage] += 1
            self.stage_seconds[stage] += seconds
        for sequence, tokens in outcomes:
            if isinstance(tokens, list):
                if len(sequence.tokens) - len(tokens) > sequence.num_prompt_tokens:
                    TOKEN_SECONDS.observe((now - sequence.waiting_since) / len(tokens))
                sequence.waiting_since = now

    def _trace_hold(self, sequences: Iterable[Sequence]) -> None:
        for trace in filter(None, (sequence.trace for sequence in sequences)):
            if self._state is EngineState.SERVING:
                trace.resume()
            else:
                trace.hold(self.outage.reason if self.outage else "Switching")

    def _on_hold_expired(self) -> None:
        self.fail_all(self._unavailable())
        if self._state is EngineState.IDLE:
            # New requests must still be held, or none would be there to wake the shards for.
            self._hold_timer.stop()

    def _unavailable(self) -> LayerlineError:
        why = self._last_outage.message
        return LayerlineError(
            "Unavailable", f"the model has not been served for {self.hold_seconds:g} s: {why}"
        )


def _now() -> float:
    return asyncio.get_running_loop().time()
