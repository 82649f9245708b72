"""Makes a run of slime's dumps: each file is one step's batch."""

import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from rollbook.consumers.analysis import slime
from rollbook.consumers.models import source
from rollbook.infra.store import FileStore, Store, names
from rollbook.pipeline import packs
from rollbook.pipeline.folder import MODEL, RunFolder
from rollbook.pipeline.founding import found
from rollbook.schemas import events as e
from rollbook.schemas import samples
from rollbook.schemas.config import parse_config
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import FORMAT, NO_FACTS, NO_MODEL, Manifest, Origin
from rollbook.schemas.records import Claim, GroupRef, Policy, Prompt, Result, task_id

SOURCE = "slime"
_ANY = 2**31 - 1


def import_dumps(out: RunFolder, paths: Sequence[Path], model: str | None, reward_key: str | None) -> None:
    """With a `model`, the run can also be replayed and its tokens decoded."""
    files = slime.find(paths)
    config = parse_config({"model": model or NO_MODEL, "train.steps": len(files)})
    origin = Origin("import", str(files[0].resolve().parent), len(files), _ANY, [])
    with tempfile.TemporaryDirectory(prefix="rollbook-") as scratch:
        facts = source.adopt(source.locate(model), Path(scratch, MODEL)) if model else NO_FACTS

        def fill(store: Store) -> Iterator[e.Event]:
            for name in names(own := FileStore(Path(scratch)), MODEL):
                store.adopt(own, name)
            count = 0
            for step, file in enumerate(files, 1):
                dump = slime.read(file, step, reward_key)
                _check_vocabulary(file, dump, facts.vocabulary)
                yield from _step(store, dump, step, count)
                count += len(dump.groups)

        found(out, Manifest(FORMAT, secrets.token_hex(8), config, facts, None, False, None, origin), fill)


def _check_vocabulary(file: Path, dump: slime.Dump, size: int) -> None:
    for group in dump.groups:
        for tokens in (group.prompt_tokens, *(sample.tokens for sample in group.samples)):
            if len(tokens) and not 0 <= tokens.min() <= tokens.max() < size:
                raise InputError(f"{file} holds a token id that is negative, or that the model does not have")


def _step(store: Store, dump: slime.Dump, step: int, count: int) -> Iterator[e.Event]:
    groups = [replace(group, task=task_id(SOURCE, position)) for position, group in enumerate(dump.groups, count)]
    name, hash = packs.write_rows(store, samples.lay_out(groups))
    refs = [GroupRef(group.task, name, hash, row, group.tokens, group.since) for row, group in enumerate(groups)]
    prompts = [
        Prompt(group.prompt_tokens.tobytes(), group.prompt, group.label, group.metadata, origin)
        for group, origin in zip(groups, dump.origins, strict=True)
    ]
    yield e.Configured(Policy(groups=len(groups)))
    yield e.Submitted(SOURCE, count, prompts, "")
    yield e.Leased(SOURCE, str(step), [Claim(ref.task, number) for number, ref in enumerate(refs, count + 1)])
    yield from (e.Accepted(sequence, Result(sequence + 1, ref)) for sequence, ref in enumerate(refs, count))
    yield e.Batched(step, refs)
