"""Drives one revision's scheduler over its pipeline, and holds requests while there is none."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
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
from layerline_coordinator.scheduler.parking import CachePart
from layerline_coordinator.scheduler.scheduler import Outcome, Scheduler
from layerline_coordinator.sequence.sequence import Sequence
from layerline_coordinator.telemetry.metrics import QUEUE_SECONDS, TOKEN_SECONDS
from layerline_coordinator.telemetry.request_trace import RequestTrace

_TIMED_STEPS = 100
# The next step waits this long for masks. Without them it would leave their sequences a step behind.
_MASK_WAIT_SECONDS = 0.003
# A short hold time must not make a slow step, or an export's slow reader, look like a stall.
_MIN_STALL_SECONDS = 60.0


class Engine:
    """Takes requests, sends the scheduler's steps, and delivers each result's tokens to their handles.

    It knows nothing of shards. A `Pipeline` gives it a function to send steps with, and passes results back.
    Requests outlive a pipeline: they are held for up to `hold_seconds`, and then go on over the next one.
    """

    def __init__(
        self, scheduler: Scheduler, hold_seconds: float, structured_output: StructuredOutputManager
    ) -> None:
        self.scheduler = scheduler
        self.hold_seconds = hold_seconds
        self.handles: dict[Sequence, RequestHandle] = {}
        self.num_connections = 0
        # This and the next count by stage, since the last `connect`.
        self.stage_steps: Counter[int] = Counter()
        self.stage_seconds: defaultdict[int, float] = defaultdict(float)
        scheduler.report_admissions(lambda sequence: QUEUE_SECONDS.observe(_now() - sequence.waiting_since))
        self._structured_output = structured_output
        self._mask_tasks: set[asyncio.Task[None]] = set()
        self._state = EngineState.HOLDING
        self._last_outage = Problem(reason="Loading", message="the shards are loading their layers")
        self._send: Callable[[Step], None] = _send_nowhere
        self._epoch = 0
        self._sent_at: dict[int, float] = {}
        self._tracing = False  # Steps are not searched for traced requests until one has come.
        self._traced: dict[int, TracedStep] = {}
        self._admitting, self._admission_forced = True, False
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
        """Whether every request that is left could as well start again elsewhere."""
        working = self.serving and self.scheduler.running
        return not (working or any(sequence.begun for sequence in self.handles))

    @property
    def stall_seconds(self) -> float:
        """How long running requests may make no progress while something waits for them to end."""
        return max(self.hold_seconds, _MIN_STALL_SECONDS)

    def submit(
        self, request: Generation, outputs: OutputQueue | None = None, trace: RequestTrace | None = None
    ) -> RequestHandle:
        """Queues a request, and returns the handle from which its tokens can be read."""
        return self.enter(Sequence.of(request, trace), RequestHandle(outputs))

    def enter(self, sequence: Sequence, handle: RequestHandle) -> RequestHandle:
        """Queues a sequence under a handle. Raises `Unavailable` if an outage has outlasted the hold time."""
        if self._hold_timer.expired:
            raise self._unavailable()
        if self.drained:
            self.note_progress()
        handle.on_close = lambda: self._cancel(sequence)
        handle.on_pin = lambda: setattr(sequence, "begun", True)
        self.handles[sequence], sequence.waiting_since = handle, _now()
        self.scheduler.add(sequence)
        if sequence.trace:
            self._tracing = True
            sequence.trace.enqueue()
            self._trace_hold([sequence])
        self._request_masks([sequence])
        if not self.serving:
            self._hold_timer.start(self.hold_seconds)
        # Steps are sent soon and not now, so that requests which arrive together share one.
        asyncio.get_running_loop().call_soon(self._send_steps)
        return handle

    def configure(self, sizing: Sizing, stages: int) -> None:
        """Adopts a plan's sizes, and fails the sequences that no longer fit its context."""
        outcomes = self.scheduler.configure(sizing, stages, sending=self._state is EngineState.SERVING)
        self._send_steps()
        self._deliver(outcomes)

    def connect(
        self, send: Callable[[Step], None], epoch: int, greetings: Collection[StepResult] = ()
    ) -> None:
        """Starts serving over a new pipeline, whose first stage `send` reaches. Each shard has a greeting."""
        keeps_slots = bool(greetings) and all(greeting.keeps_slots for greeting in greetings)
        self.scheduler.use_slots(
            keeps_slots, overlaps=[greeting.overlaps for greeting in greetings] == [True]
        )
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
        self._send_steps()

    def disconnect(self, why: Problem) -> None:
        """Holds all requests because the pipeline is gone. The steps in flight will be made again."""
        if self.serving:
            self._set_state(EngineState.HOLDING)
        self._send, self._last_outage = _send_nowhere, why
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
        """Gives held requests the whole hold time again, because a pipeline is on its way."""
        if not self.serving:
            self._hold_timer.stop()
            self._hold_timer.start(self.hold_seconds)

    def become_idle(self) -> None:
        """Notes that having no pipeline is intended, so the hold time counts from the next request."""
        self._set_state(EngineState.IDLE)
        if not self.handles:
            self._hold_timer.stop()

    def pause(self, paused: bool) -> None:
        """Stops or resumes sending steps. It has no effect on an engine without a pipeline."""
        if self.serving:
            self._set_state(EngineState.PAUSED if paused else EngineState.SERVING)
        self._trace_hold(self.handles)
        self._send_steps()

    def admit(self, admitting: bool) -> None:
        """Says whether new requests may run. Those that have begun always may."""
        self._admitting = admitting
        self.scheduler.admitting = admitting or self._admission_forced
        self._send_steps()

    @contextmanager
    def force_admission(self) -> Iterator[None]:
        """Lets new requests run within the block, whatever `admit` was told."""
        try:
            self._admission_forced = True
            self.admit(self._admitting)
            yield
        finally:
            self._admission_forced = False
            self.admit(self._admitting)

    def note_progress(self) -> None:
        """Restarts the time after which `fail_stalled` takes the running requests for stalled."""
        self._progressed_at = _now()

    def fail_stalled(self) -> None:
        """Fails the running requests if none has made progress for `stall_seconds`.

        Call it now and then while something waits for them to end.
        """
        if self.drained:
            self.note_progress()
        elif _now() - self._progressed_at >= self.stall_seconds:
            message = (
                f"this completion made no progress for {self.stall_seconds:g} s while its end was awaited"
            )
            stalled = [s for s in self.handles if s.begun or (s.pages and self.serving)]
            self._fail(stalled, LayerlineError("DrainLimit", message))
            self.note_progress()

    async def import_rows(self, sequence: Sequence, part: CachePart, data: bytes) -> None:
        """Has the shards store imported KV in the sequence's pages, unless it loses those first."""
        self.scheduler.parking.import_rows(sequence, part, data)
        self._send_steps()
        await self.wait_until(lambda: not self.scheduler.parking.pending_imports)
        await self.wait_for_steps()

    async def wait_for_steps(self) -> None:
        """Waits for the steps that are in flight now. Raises `ShardLost` if there is no pipeline."""
        steps = set(self.scheduler.in_flight)
        await self.wait_until(lambda: steps.isdisjoint(self.scheduler.in_flight))

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for a condition that a completed step or a cancellation makes true.

        Raises `ShardLost` if there is no pipeline, or if it goes meanwhile.
        """
        while self.serving and not condition():
            self._progressed.clear()
            await self._progressed.wait()
        self.raise_any_outage()

    def raise_any_outage(self) -> None:
        if outage := self.outage:
            raise LayerlineError(SHARD_LOST, outage.message)

    def complete(self, result: StepResult) -> None:
        """Takes a step's result, sends the next steps, and delivers the new tokens."""
        if traced := self._traced.pop(result.id, None):
            traced.complete(result.stage_seconds)
        outcomes = self.scheduler.complete(result, _now() - self._sent_at.pop(result.id))
        if self._request_masks([sequence for sequence, _ in outcomes if sequence.grammar_state]):
            asyncio.get_running_loop().call_later(_MASK_WAIT_SECONDS, self._send_steps)
        else:
            # Steps go before tokens, because the shards are idle until they get the next one.
            self._send_steps()
        self._deliver(outcomes)
        self._measure(result, outcomes)
        # A step that yields a token has been through every stage.
        if any(isinstance(item, list) for _, item in outcomes):
            self._timings.append(list(result.layer_seconds))
            self._timed_steps += 1
        self.note_progress()
        self._progressed.set()

    def fail_step(self, result: StepResult) -> None:
        """Takes the error of a step that a shard could not run, and fails the sequences that are given up."""
        self._deliver(self.scheduler.fail_step(result))

    def timings(self) -> list[StageTiming]:
        """Returns each stage's mean time for a layer, over the latest steps that yielded tokens."""
        return [
            StageTiming(samples=self._timed_steps, seconds_per_layer=fmean(seconds))
            for seconds in zip(*self._timings, strict=True)
        ]

    def take_all(self) -> list[tuple[Sequence, RequestHandle]]:
        """Removes every request without failing it, and returns them all, as for a hand-over."""
        taken, self.handles = list(self.handles.items()), {}
        for sequence, _ in taken:
            self.scheduler.remove(sequence)
            if sequence.trace:
                sequence.trace.dequeue()
                sequence.trace.resume()
        self._structured_output.forget(sequence for sequence, _ in taken)
        return taken

    def fail_all(self, error: LayerlineError) -> None:
        for _, handle in self.take_all():
            handle.put(error)

    def fail_begun(self, error: LayerlineError) -> None:
        """Fails the requests that have begun, which no other revision could finish."""
        self._fail([sequence for sequence in self.handles if sequence.begun], error)

    def fail_parked(self, error: LayerlineError) -> None:
        """Fails the exports and imports of saved conversations."""
        self._fail([sequence for sequence in self.handles if sequence.parked], error)

    def fail_unbegun(self, error: LayerlineError) -> None:
        """Fails the requests that wait for admission and have not begun."""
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
            self._structured_output.forget([sequence])
            self._send_steps()
            self._progressed.set()

    def _request_masks(self, sequences: list[Sequence]) -> bool:
        """Starts fetching masks for the sequences under a grammar, and returns whether there are any."""
        needs = [
            MaskNeed(s, s.grammar_state, *self.scheduler.propose_for_masks(s))
            for s in sequences
            if s.grammar_state and not s.done
        ]
        if needs:
            task = asyncio.create_task(self._await_masks(needs))
            self._mask_tasks.add(task)
            task.add_done_callback(self._mask_tasks.remove)
        return bool(needs)

    async def _await_masks(self, needs: list[MaskNeed]) -> None:
        for sequence, error in await self._structured_output.compute_masks(needs):
            self._fail([sequence] if sequence in self.handles else [], error)
        self._send_steps()

    def _send_steps(self) -> None:
        """Sends steps for as long as the engine is serving and the scheduler has one."""
        while self._state is EngineState.SERVING and (step := self.scheduler.next_step()):
            step.epoch = self._epoch
            self._sent_at[step.id] = _now()
            if self._tracing:
                self._traced[step.id] = TracedStep(self.scheduler.in_flight[step.id])
            self._send(step)

    def _deliver(self, outcomes: Iterable[Outcome]) -> None:
        for sequence, outcome in outcomes:
            handle = self.handles[sequence]
            if sequence.done:
                del self.handles[sequence]
                self._structured_output.forget([sequence])
            if isinstance(outcome, list):
                for token in outcome:
                    handle.put(token)
            else:
                handle.put(outcome)

    def _measure(self, result: StepResult, outcomes: Iterable[Outcome]) -> None:
        now = _now()
        for stage, seconds in enumerate(result.stage_seconds):
            self.stage_steps[stage] += 1
            self.stage_seconds[stage] += seconds
        gaps = []
        for sequence, tokens in outcomes:
            if isinstance(tokens, list):
                if len(sequence.tokens) - (count := len(tokens)) > sequence.num_prompt_tokens:
                    gaps.append((now - sequence.waiting_since) / count)
                sequence.waiting_since = now
        TOKEN_SECONDS.observe_all(gaps)

    def _trace_hold(self, sequences: Iterable[Sequence]) -> None:
        """Opens or closes the span `hold` in the sequences' traces, as the state demands."""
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


def _send_nowhere(step: Step) -> None:
    """Stands in for the sender while there is no pipeline, so that a closed stream can be freed."""


def _now() -> float:
    return asyncio.get_running_loop().time()
