"""A task whose samples are one reply each. They share a request, and their partial is saved whole."""

from collections.abc import Callable

from rollbook.consumers.rollout.drafts import Draft, seed_of
from rollbook.consumers.rollout.work import Assignment, Part
from rollbook.schemas.samples import Group


class Replies:
    """Implements `Work`."""

    def __init__(self, decode: Callable[[list[int]], str], assignment: Assignment) -> None:
        self._decode, self._assignment = decode, assignment
        lease, sampling, seed = assignment.lease, assignment.sampling, assignment.seed
        self._prompt = lease.prompt.tokens
        sizes = (sampling.max_new_tokens, len(self._prompt))
        if assignment.saved:
            self._drafts = [Draft(it.index, it.seed, *sizes).extend(it) for it in assignment.saved[0].samples]
        else:
            self._drafts = [Draft(n, seed_of(seed, lease.claim.task, n), *sizes) for n in range(sampling.samples)]
        self._saved = self._tokens()

    async def finish(self) -> Group:
        assignment = self._assignment
        await assignment.generator.finish(assignment.lease, self._prompt, self._drafts, assignment.alive)
        return assignment.group([draft.sample(self._decode(draft.tokens)) for draft in self._drafts])

    def take_unsaved(self) -> Part | None:
        if self._tokens() == self._saved:
            return None
        self._saved = self._tokens()
        return Part(0, self._assignment.group([draft.sample() for draft in self._drafts]))

    def _tokens(self) -> int:
        return sum(len(draft.tokens) for draft in self._drafts)
