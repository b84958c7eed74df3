"""Runs a case, and compares all that comes out with the oracle."""

import asyncio
import itertools
import json
import math
import pprint
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import npystream as ns
from tests.differential import oracle
from tests.differential.cases import draw_case
from tests.differential.dataset import Dataset
from tests.differential.formats import FORMATS
from tests.support.choices import block_order
from tests.support.items import AsyncFile, chunks
from tests.support.samples import named
from tests.support.selections import same

READER_ONLY = ("ragged", "shape", "fill")


def check_seed(seed, device):
    case = draw_case(seed)
    with (
        noted(lambda: f"seed {seed} on {device}:\n{pprint.pformat(case, width=100, compact=True)}"),
        tempfile.TemporaryDirectory() as folder,  # thousands of cases would fill tmp_path
        ns.Engine(device=device, **case.engine) as engine,
    ):
        trial = Trial(case, Dataset(case, Path(folder)), engine, device)
        asyncio.run(trial.run())


@contextmanager
def noted(text):
    try:
        yield
    except BaseException as error:  # pytest's own failures and time-outs are not Exceptions
        error.add_note(text())
        raise


def error_for(*damages):
    return tuple(FileNotFoundError if d == "missing" else ns.FormatError for d in damages)


def assert_same(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), (
        f"found {found.dtype} {found.shape}, wanted {wanted.dtype} {wanted.shape}"
    )
    assert found.flags.c_contiguous
    assert same(found, wanted), f"found\n{found}\nwanted\n{wanted}"


class Trial:
    def __init__(self, case, data, engine, device):
        self.case, self.data, self.engine, self.device = case, data, engine, device
        self.masks = case.reader.get("on_error") == "mask"
        self.length = len(case.recipe.places(0))

    async def run(self):
        case, epoch = self.case, self.case.epoch
        states = await self.check_team(case.team, epoch)
        if case.resume and states:
            order = self.order(epoch)
            taken = self.steps_before_saving(order)
            start = taken * case.team.world * case.team.batch_size
            if finished := taken == len(oracle.steps(order, case.team, 0)):
                epoch, start = epoch + 1, 0
            assert states == states[:1] * len(states)
            assert (states[0]["epoch"], states[0]["position"]) == (epoch, start)
            assert states[0]["finished"] == finished
            await self.check_team(case.resume.team, epoch, start, json.loads(json.dumps(states[0])))
        self.check_indexing()
        for file, item in case.loads:
            with noted(lambda file=file, item=item: f"loading file {file} as {item}"):
                await self.check_load(file, item)

    def order(self, epoch):
        options = self.case.reader
        if "sampler" in options:
            sampler = options["sampler"]
            return sampler(epoch).tolist() if callable(sampler) else sampler
        indices = np.arange(self.length)
        if "shuffle" not in options:
            return indices.tolist()
        if isinstance(options["shuffle"], ns.Blocks):
            return block_order(self.length, options["shuffle"], options["seed"], epoch)
        # It depends on the seed, epoch and length alone, so the plainest reader can tell it.
        plain = {"batch_size": self.length, "shuffle": True, "seed": options["seed"]}
        with ns.Reader(indices, engine=self.engine, **plain) as reader:
            reader.set_epoch(epoch)
            (order,) = [batch.tolist() for batch in reader]
        assert sorted(order) == indices.tolist()
        assert order != indices.tolist() or self.length < 12
        return order

    def steps_before_saving(self, order):
        return math.ceil(self.case.resume.after * len(oracle.steps(order, self.case.team, 0)))

    async def check_team(self, team, first_epoch, start=0, state=None):
        """Check every rank, and return the states that they saved."""
        case, states = self.case, []
        orders = {e: self.order(e) for e in range(first_epoch, first_epoch + case.passes)}
        saves = self.steps_before_saving(orders[first_epoch]) if case.resume and not state else 0
        for rank in range(team.world):
            shard = (rank, team.world) if team.world > 1 else None
            options = {"batch_size": team.batch_size, "shard": shard, "last": team.last}
            async with ns.Reader(
                self.data.source(), engine=self.engine, **options, **case.reader
            ) as reader:
                if state:
                    reader.load_state_dict(state)
                elif first_epoch:
                    reader.set_epoch(first_epoch)
                assert len(reader) == len(oracle.steps(orders[first_epoch], team, rank))
                for epoch, order in orders.items():
                    at, save = (start, saves) if epoch == first_epoch else (0, 0)
                    steps = oracle.steps(order, team, rank, at)
                    with (
                        noted(lambda at=(rank, team, epoch, at): f"rank, team, epoch, start: {at}"),
                        warnings.catch_warnings(),
                    ):
                        warnings.filterwarnings("ignore", "a bad sample is masked")
                        if not await self.check_pass(reader, epoch, steps, save, states):
                            break
        return states

    async def check_pass(self, reader, epoch, steps, save, states):
        """Return whether the reader has gone on to the next epoch."""
        assert reader.epoch == epoch
        iterator = aiter(reader) if self.case.asynchronous else iter(reader)

        async def advance():
            return await anext(iterator, None) if self.case.asynchronous else next(iterator, None)

        held, bad, whole = [], {}, bool(steps)
        for number, step in enumerate(steps, 1):
            bad |= self.bad_files(step, epoch)
            if bad and not self.masks:
                with pytest.raises(error_for(*bad.values())) as caught:
                    await advance()
                assert named(caught.value) in bad
                whole = False
                break
            held.append((await advance(), step))
            if number == save:
                states.append(reader.state_dict())
            if not self.case.hoards:
                self.check_step(*held.pop(), epoch)
        else:
            assert await advance() is None, "there is a batch too many"
            self.check_errors(reader.errors, steps, epoch, bad)
        for found, step in held:
            self.check_step(found, step, epoch)
        return whole

    def bad_files(self, step, epoch):
        samples = [sample for index in step.indices for sample in self.data.find(index, epoch)]
        return {sample.path: sample.damage for sample in samples if sample.damage}

    def check_errors(self, errors, steps, epoch, bad):
        """A sample that only pads the epoch is reported by the rank whose own it is."""
        own = [index for step in steps for index in itertools.compress(step.indices, step.real)]
        assert len(errors) == sum(is_masked(self.data.find(k, epoch)) for k in own), errors
        for error in errors:
            assert isinstance(error, error_for(bad[named(error)])), error

    def check_step(self, found, step, epoch):
        assert found is not None, f"the pass ended before {step}"
        draws = zip(step.indices, step.repeats, strict=True)
        repeats = [self.data.repeat(index, epoch, before) for index, before in draws]
        paired = [self.data.find(index, epoch) for index in step.indices]
        masked = list(map(is_masked, paired))
        valid = [real and not bad for real, bad in zip(step.real, masked, strict=True)]
        for number, batch in enumerate(self.data.unpack(found)):
            samples = [pair[number] for pair in paired]
            with noted(lambda number=number: f"column {number}, indices {step.indices[:50]}"):
                assert batch.indices.tolist() == step.indices
                assert batch.valid.tolist() == valid
                assert batch.paths == unless_none([sample.path for sample in samples])
                rows = None if batch.rows is None else batch.rows.tolist()
                assert rows == unless_none([sample.row for sample in samples])
                assert (batch.epoch, batch.device) == (epoch, self.device)
                wanted = [
                    sample.values(seed=self.case.reader["seed"], epoch=epoch, repeat=repeat)
                    for sample, repeat in zip(samples, repeats, strict=True)
                ]
                check_values(batch, wanted, masked, [sample.options for sample in samples])

    def check_indexing(self):
        for number, source in enumerate(self.data.unpack(self.data.source(), object)):
            assert len(source) == self.length
            for index in () if isinstance(source, np.ndarray) else (self.length // 3, -1):
                sample = self.data.find(index, 0)[number]
                with noted(lambda at=(number, index): f"column and index: {at}"):
                    if sample.damage:
                        with pytest.raises(error_for(sample.damage)):
                            source[index]
                        continue
                    wanted = sample.values(seed=0, epoch=0, repeat=self.data.repeat(index, 0, 0))
                    if sample.options.get("ragged") == "pad":
                        wanted = oracle.padded([wanted], [sample.options])[0, ...]
                    assert_same(source[index], wanted)

    async def check_load(self, file, kind):
        group = self.data.groups[0]
        samples = group.columns[0]
        options = {k: v for k, v in samples.column.options.items() if k not in READER_ONLY}
        item, damage = group.path(samples.column, file), samples.damage(file)
        uploads = FORMATS[samples.column.files[file].format].uploads
        if kind != "path" and damage != "missing" and uploads:
            data = Path(item).read_bytes()
            size = max(len(data) // 50, 1 + self.case.seed % 200)
            item = {"bytes": data, "stream": chunks(data, size), "file": AsyncFile(data)}[kind]
        if damage:
            with pytest.raises(error_for(damage)):
                await self.engine.load(item, **options)
            return
        tensor = await self.engine.load(item, **options)
        wanted = oracle.convert(samples.arrays[file], options)
        assert (tensor.dtype, tensor.shape) == (wanted.dtype, wanted.shape)
        assert tensor.device == self.device
        assert_same(tensor.numpy(), wanted)


def is_masked(paired):
    return any(sample.damage for sample in paired)


def unless_none(answers):
    return answers if answers.count(None) < len(answers) else None


def check_values(batch, wanted, masked, options):
    ragged, dtype, shapes = options[0].get("ragged"), wanted[0].dtype, batch.shapes
    for position in np.flatnonzero(masked):
        # No shape is promised for a masked sample of a ragged source.
        shape = shapes[position] if ragged else wanted[position].shape
        wanted[position] = oracle.filled(shape, dtype, options[position])
    assert batch.dtype == dtype
    assert shapes == [sample.shape for sample in wanted]
    if ragged == "keep" and len(set(shapes)) > 1:
        axes = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True)]
        assert batch.shape == (len(wanted), *axes)
        for tensor, sample in zip(batch, wanted, strict=True):
            assert_same(tensor.numpy(), sample)
        return
    whole = oracle.padded(wanted, options) if ragged == "pad" else np.stack(wanted)
    assert batch.shape == batch.data.shape == whole.shape
    assert_same(batch.numpy(), whole)
    assert_same(batch[-1].numpy(), whole[-1, ...])
