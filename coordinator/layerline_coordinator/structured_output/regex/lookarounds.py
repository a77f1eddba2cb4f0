"""Rewrites a pattern with look-arounds as one without, by way of a finite automaton."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple, TypeAlias

from layerline_coordinator.structured_output.regex.syntax import (
    Anchor,
    Atom,
    Group,
    Node,
    Repeat,
    Unenforceable,
)

_MAX_PLACES = 20_000
_MAX_STATES = 30_000
_MAX_STEPS = 2_000_000  # This is a few seconds' work.
_MAX_CHARACTERS = 1 << 17
_TOO_COMPLEX = "it is too complex"
_ANY = Atom(r"[\s\S]")
_WORD = Atom(r"\w")
# Regex engines differ on whether these are spaces or line ends, so no output gets them.
_DISPUTED = "\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_SURROGATES = "\ud800-\udfff"
_CODE_POINT = re.compile(r"\\x([0-9a-fA-F]{2})|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|(.)", re.DOTALL)
_MATCHED = 0  # This is the place after a match, where anything may follow.

_Ranges: TypeAlias = list[tuple[int, int]]


class _Thread(NamedTuple):
    """Holds one way to match: a place in the pattern, and the look-aheads on the way that are still open."""

    place: int
    # Each condition says whether its look-ahead is negated, and which state that has reached.
    conditions: frozenset[tuple[bool, "_State"]] = frozenset()


_State: TypeAlias = frozenset[_Thread]


class _Budget:
    """Bounds the work on one pattern. It counts steps and not time, so that every replica judges alike."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise Unenforceable(_TOO_COMPLEX)


def without_assertions(pattern: Group) -> str:
    """Returns an anchored pattern for the strings in which this one is found. Raises `Unenforceable`."""
    budget = _Budget()
    automaton = _Automaton(pattern, budget)
    moves, accepting = automaton.determinized()
    return f"^{_pattern_of(*_minimized(moves, accepting, budget), automaton.letters, budget)}$"


class _Automaton:
    """Follows all ways to match a pattern at once.

    Its alphabet is made of letters. A letter is a set of all the characters that the pattern treats alike.
    """

    def __init__(self, pattern: Group, budget: _Budget) -> None:
        self._budget = budget
        self._places: list[tuple[Atom | Anchor | Group | None, list[int]]] = [(_ANY, [_MATCHED])]
        self._atoms = {_ANY, _WORD}
        self._looks_back = False
        self._start = self._add(Repeat(_ANY, 0, None), self._add(pattern, _MATCHED))
        letters = _letters(self._atoms, budget)
        self._matching, self.letters = list(letters), list(letters.values())

    def determinized(self) -> tuple[list[list[int]], list[bool]]:
        """Returns each state's successor by letter, and whether a string may end in it.

        State 0 is the start.
        """
        first = frozenset({_Thread(self._start)})
        states: list[tuple[_State, frozenset[Atom] | None]] = [(first, None)]
        numbers, moves, accepting = {states[0]: 0}, [], []
        for state, before in states:
            row = []
            for letter in self._matching:
                successor = self._step(state, before, letter), letter if self._looks_back else frozenset()
                if successor not in numbers:
                    numbers[successor] = len(states)
                    states.append(successor)
                row.append(numbers[successor])
            if len(states) > _MAX_STATES:
                raise Unenforceable(_TOO_COMPLEX)
            moves.append(row)
            accepting.append(bool(self._step(state, before, None)))
        return moves, accepting

    def _place(self, node: Atom | Anchor | Group | None, *following: int) -> int:
        if len(self._places) > _MAX_PLACES:
            raise Unenforceable(_TOO_COMPLEX)
        self._places.append((node, list(following)))
        return len(self._places) - 1

    def _add(self, node: Node, then: int) -> int:
        """Returns the place that matches the node and goes on to `then`."""
        if isinstance(node, Repeat):
            place = then if node.most is not None else self._place(None, then)
            if node.most is None:
                self._places[place][1].append(self._add(node.body, place))
            for _ in range((node.most or 0) - node.least):
                place = self._place(None, self._add(node.body, place), then)
            for _ in range(node.least):
                place = self._add(node.body, place)
            return place
        if isinstance(node, Atom):
            self._atoms.add(node)
        elif isinstance(node, Anchor):
            self._looks_back |= node.kind in "bB"
        elif node.looks == "behind":
            self._atoms.update(_atoms_behind(node))
            self._looks_back = True
        else:
            starts = []
            for branch in node.branches:
                place = _MATCHED if node.looks else then
                for each in reversed(branch):
                    place = self._add(each, place)
                starts.append(place)
            either = self._place(None, *starts)
            return self._place(node, then, either) if node.looks else either
        return self._place(node, then)

    def _step(self, state: _State, before: frozenset[Atom] | None, letter: frozenset[Atom] | None) -> _State:
        """Returns the state after reading `letter`, which follows the letter `before`.

        A letter is given as the atoms that match it, and None stands for beyond either end of the string.
        """
        pending, seen, moved = list(state), set(), set[_Thread]()
        while pending:
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            self._budget.spend(1 + len(thread.conditions))
            node, following = self._places[thread.place]
            if isinstance(node, Atom):
                if thread.place == _MATCHED if letter is None else node in letter:
                    moved.update(self._with_conditions(following[0], thread, before, letter))
            elif isinstance(node, Group) and node.looks == "ahead":
                condition = node.negated, frozenset({_Thread(following[1])})
                pending.append(_Thread(following[0], thread.conditions | {condition}))
            elif node is None or _holds(node, before, letter):
                pending += [_Thread(place, thread.conditions) for place in following]
        return frozenset({_Thread(_MATCHED)} if _Thread(_MATCHED) in moved else moved)

    def _with_conditions(
        self, place: int, thread: _Thread, before: frozenset[Atom] | None, letter: frozenset[Atom] | None
    ) -> Iterator[_Thread]:
        """Yields the thread at its next place, unless the letter makes one of its look-aheads fail."""
        still_open = set()
        for negated, state in thread.conditions:
            state = self._step(state, before, letter)
            if state and _Thread(_MATCHED) not in state:
                still_open.add((negated, state))
            elif bool(state) == negated:
                return
        yield _Thread(place, frozenset(still_open))


def _holds(node: Anchor | Group, before: frozenset[Atom] | None, after: frozenset[Atom] | None) -> bool:
    """Returns whether an anchor or a look-behind holds between two letters."""
    if isinstance(node, Group):
        return any(atom in (before or ()) for atom in _atoms_behind(node)) != node.negated
    if node.kind in "bB":
        return ((_WORD in (before or ())) != (_WORD in (after or ()))) == (node.kind == "b")
    return (before if node.kind == "^" else after) is None


def _atoms_behind(look: Group) -> list[Atom]:
    atoms = [branch[0] for branch in look.branches if len(branch) == 1 and isinstance(branch[0], Atom)]
    if len(atoms) < len(look.branches):
        raise Unenforceable("it looks behind by more than one character")
    return atoms


def _letters(atoms: set[Atom], budget: _Budget) -> dict[frozenset[Atom], _Ranges]:
    """Sorts all characters by the atoms that match them. Past ASCII, that changes only where one is named."""
    named = _DISPUTED + _SURROGATES + "".join(atom.source for atom in atoms)
    codes = {ord(m[4]) if m[4] else int(m[1] or m[2] or m[3], 16) for m in _CODE_POINT.finditer(named)}
    starts = sorted(code for code in {*range(0x81), *codes, *(code + 1 for code in codes)} if code < 0x110000)
    budget.spend(len(atoms) * len(starts))
    tests, left_out = {atom: _compiled(atom) for atom in atoms}, re.compile(f"[{_DISPUTED}{_SURROGATES}]")
    letters = defaultdict(list)
    for start, end in zip(starts, [*starts[1:], 0x110000], strict=True):
        if not left_out.match(chr(start)):
            letter = frozenset(atom for atom, test in tests.items() if test.fullmatch(chr(start)))
            letters[letter].append((start, end - 1))
    return letters


def _compiled(atom: Atom) -> re.Pattern[str]:
    """Compiles an atom with Python's `re`, after respelling it where JavaScript reads it otherwise."""
    source = {"[^]": _ANY.source, ".": r"[^\n\r]"}.get(atom.source, atom.source)
    if source[0] == "[":
        source = "[" + re.sub(r"(\\[dswDSW])-|(\\.)|([\[&~|])", _literal_in_class, source[1:])
    try:
        return re.compile(source, re.ASCII)
    except (re.error, OverflowError):
        raise Unenforceable(f"its {atom.source:.40} is not supported here") from None


def _literal_in_class(found: re.Match[str]) -> str:
    return rf"{found[1]}\-" if found[1] else found[2] or f"\\{found[3]}"


def _minimized(
    moves: list[list[int]], accepting: list[bool], budget: _Budget
) -> tuple[dict[int, list[int]], set[int]]:
    """Joins the states that accept the same strings. State 0 is still the start."""
    classes, count = list(map(int, accepting)), 0
    while True:
        budget.spend(len(moves) * len(moves[0]) // 4)
        numbers: dict[tuple[int, ...], int] = {}
        signatures = [(own, *map(classes.__getitem__, row)) for own, row in zip(classes, moves, strict=True)]
        classes = [numbers.setdefault(signature, len(numbers)) for signature in signatures]
        if count == (count := len(numbers)):
            break
    joined = {own: [classes[state] for state in row] for own, row in zip(classes, moves, strict=True)}
    return joined, {own for own, accepts in zip(classes, accepting, strict=True) if accepts}


def _pattern_of(
    moves: dict[int, list[int]], accepting: set[int], letters: list[_Ranges], budget: _Budget
) -> str:
    """Writes an automaton as a pattern, by state elimination.

    It takes the states out one by one, and writes the ways through each on the edges around it.
    """
    start, end = -1, -2
    edges: dict[int, dict[int, str]] = {start: {0: ""}}
    sources: defaultdict[int, set[int]] = defaultdict(set, {0: {start}})
    for state, row in moves.items():
        edges[state] = {end: ""} if state in accepting else {}
        for target, run in groupby(sorted(zip(row, letters, strict=True)), lambda move: move[0]):
            edges[state][target] = _character_class([each for _, ranges in run for each in ranges])
            sources[target].add(state)

    def cost(state: int) -> tuple[int, int]:
        ins = [len(edges[source][state]) for source in sources[state] - {state}]
        outs = [len(text) for target, text in edges[state].items() if target != state]
        budget.spend(1 + len(ins) + len(outs))
        return sum(ins) * (len(outs) - 1) + sum(outs) * (len(ins) - 1), sum(ins) + sum(outs)

    while len(edges) > 1:
        state = min(sorted(edges.keys() - {start}), key=cost)
        outs = edges.pop(state)
        loop = f"(?:{outs.pop(state)})*" if state in outs else ""
        for target in outs:
            sources[target].discard(state)
        for source in sources.pop(state, set()) - {state}:
            lead = edges[source].pop(state) + loop
            budget.spend(len(outs))
            for target, text in outs.items():
                other = edges[source].get(target)
                edges[source][target] = lead + text if other is None else f"(?:{other}|{lead}{text})"
                sources[target].add(source)
                if len(edges[source][target]) > _MAX_CHARACTERS:
                    raise Unenforceable(_TOO_COMPLEX)
    return edges[start].get(end, r"[^\s\S]")


def _character_class(ranges: _Ranges) -> str:
    joined: _Ranges = []
    for first, last in sorted(ranges):
        joined.append((joined.pop()[0] if joined and joined[-1][1] + 1 == first else first, last))
    return f"[{''.join(_escaped(a) + (f'-{_escaped(b)}' if b > a else '') for a, b in joined)}]"


def _escaped(code: int) -> str:
    return chr(code) if code > 0x7F or chr(code).isalnum() else rf"\x{code:02x}"
