"""A stand-in for PyTorch's ``DataLoader`` that reads npystream's sources."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, final

import torch

from npystream._options import flag, whole_number
from npystream.adapters._torch_dataset import dataset_of, unwrapped
from npystream.adapters._torch_sampler import InOrderSampler, ReaderSampler
from npystream.datasets._given import Sources, Stream
from npystream.datasets._sources import SourceArgument
from npystream.datasets.order._blocks import Blocks
from npystream.datasets.order._order import END, Last
from npystream.datasets.order._sampling import Sampler
from npystream.engine.reader._progress import Progress
from npystream.engine.reader._reader import Reader
from npystream.engine.reader._transform import TransformFunction
from npystream.engine.scheduling._engine import Engine
from npystream.engine.scheduling._stats import batches_of
from npystream.memory._batch import Batch
from npystream.memory._export import require_torch_gpu
from npystream.memory._gpu import Gpu

__all__ = ["DataLoader"]

_Convert = Callable[[Any], Any]

_REFUSED: dict[str, tuple[object, str]] = {
    "batch_sampler": (None, "pass sampler and batch_size"),
    "collate_fn": (None, "use the source's region, dtype and ragged, or transform"),
    "timeout": (0, "use asyncio.timeout with an npystream.Reader"),
    "worker_init_fn": (None, "the workers are threads; seed chooses what region functions draw"),
    "multiprocessing_context": (None, "the workers are threads, so leave it out"),
    "persistent_workers": (True, "the workers always stay between epochs, so leave it out"),
    "pin_memory_device": ("", "pass device"),
    "in_order": (True, "batches always come in order, so leave it out"),
}
"""PyTorch's other arguments: the one value that says what happens here, and the remedy."""


@final
class DataLoader:
    """Yields ``torch.Tensor`` batches, or dicts or tuples of them.

    On the CPU they share the batches' memory. On a GPU they are finished copies in PyTorch's own
    memory, so that ``Tensor.record_stream`` works on them.

    Each pass is the next epoch. A source with ``ragged="keep"`` gives a list of tensors. An
    argument of PyTorch's that cannot be honoured raises ``TypeError``. The arguments not listed
    here are those of ``Reader``.

    Args:
        dataset: What ``Reader`` takes, except a ``Feed``.
        num_workers: The threads of an engine of the loader's own. 0 uses the shared engine.
        pin_memory: Whether to copy batches that stay on the CPU into pinned memory. Naming a GPU
            as ``device`` is the shorter way there.
        drop_last: The same as ``last="drop"``.
        generator: A ``torch.Generator``, whose initial seed becomes ``seed``. Shuffling by it on
            several ranks gives a ``DataWarning``, since they need the same seed.
        prefetch_factor: How many batches to read ahead per worker.
        with_valid: Whether to yield ``(batch, valid)``, where ``valid`` is a boolean tensor on
            the batch's device that is false for padding and masked samples.
        with_indices: Whether to append the samples' indices, as a tensor on that device, to what
            is yielded: ``(batch, indices)``, or ``(batch, valid, indices)``.

    Attributes:
        reader: The reader underneath, for ``stats()``, ``errors``, ``shard`` and ``close()``.
        dataset: The samples of all ranks, as a map-style data set.
        sampler: This rank's indices. It has ``set_epoch``, since trainers look for that there.
    """

    def __init__(
        self,
        dataset: SourceArgument | Mapping[Any, SourceArgument] | tuple[SourceArgument, ...],
        batch_size: int = 1,
        shuffle: bool | Blocks | None = None,
        sampler: Sampler | None = None,
        *,
        num_workers: int = 0,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: Any = None,
        prefetch_factor: int | None = None,
        with_valid: bool = False,
        with_indices: bool = False,
        transform: TransformFunction | None = None,
        device: str = "auto",
        seed: int | None = None,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        last: Last | None = None,
        on_error: Literal["raise", "mask"] = "raise",
        max_errors: int = 100,
        prefetch: int | None = None,
        engine: Engine | None = None,
        **others: object,
    ) -> None:
        _check_others(others)
        given = unwrapped(dataset)
        if workers := whole_number("num_workers", num_workers, minimum=0):
            _exclude("num_workers", "engine", engine)
            engine = Engine(device=device, threads=workers)
        if flag("drop_last", drop_last) and last != "drop":
            _exclude("drop_last", "last", last)
            last = "drop"
        if generator is not None:
            _exclude("generator", "seed", seed)
            seed = generator.initial_seed()
        if prefetch_factor is not None:
            _exclude("prefetch_factor", "prefetch", prefetch)
            prefetch = whole_number("prefetch_factor", prefetch_factor, minimum=1) * (workers or 1)
        if isinstance(dataset, Stream):
            raise TypeError("a feed has no epochs and no length; read it with npystream.Reader")
        self._sources = Sources(given)
        source: Any = self._sources
        self.reader: Reader[Any] = Reader(
            source,
            batch_size=batch_size,
            device=device,
            shuffle=False if shuffle is None else shuffle,
            seed=0 if seed is None else seed,
            sampler=sampler,
            shard=shard,
            last=last,
            on_error=on_error,
            max_errors=max_errors,
            transform=transform,
            prefetch=prefetch,
            engine=engine,
        )
        ragged = [spec.shaping.ragged == "keep" for spec in self._sources.specs]
        self._listed = None if transform is not None else ragged
        self._with_indices = flag("with_indices", with_indices)
        self.reader._doubts.seed_from_generator = generator is not None
        self._with_valid = flag("with_valid", with_valid)
        self._pins = flag("pin_memory", pin_memory)
        if self._pins and not torch.cuda.is_available():
            warnings.warn("pin_memory has no effect, since PyTorch sees no GPU", stacklevel=2)
            self._pins = False
        self.dataset = dataset_of(dataset, self._sources)
        self.batch_size, self.drop_last = batch_size, last == "drop"
        in_order = self.reader._sampling.in_order
        self.sampler = InOrderSampler(self.reader) if in_order else ReaderSampler(self.reader)
        self.batch_sampler = None  # Lightning reads it wherever there is a sampler

    def __len__(self) -> int:
        """Return the batches in a whole epoch, also when a restored one has fewer left."""
        # Lightning subtracts what it has had. Knowing the length, it also fetches no batch ahead,
        # which a checkpoint would count as delivered.
        return len(self.reader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the pass begins at the first next(): Lightning makes iterators that
        # it drops, and sets the epoch after making the one that it keeps.
        for step in self.reader:
            # The last step's tensors stay until here. By now a prefetcher has joined its side
            # stream to the current one, so even work that it never recorded precedes their reuse.
            converted = self._convert(step)
            del step
            yield converted

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass, also for a sampler that has ``set_epoch``.

        A restored position is kept if this is the restored epoch.
        """
        self.sampler.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the reader's state; or only the epoch, if a sampler cannot repeat its order."""
        epoch, position = self.reader._progress.position()
        if not self.reader._sampling.repeatable:
            if position == END:
                return {"epoch": epoch + 1, "position": 0, "finished": True}
            return {"epoch": epoch, "position": position}
        state, chosen = self.reader.state_dict(), self.sampler.trainer_epoch
        return state | {"trainer_epoch": chosen} if chosen is not None and epoch > chosen else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``; see ``Reader.load_state_dict``."""
        sampler = self.reader._sampling.sampler
        iterable = sampler is not None and not callable(sampler)
        if not iterable or set(state) - {"finished"} != {"epoch", "position"}:
            self.reader.load_state_dict(state)
            self.sampler.restore(state.get("trainer_epoch"))
            return
        self.reader._progress = Progress()
        self.set_epoch(state["epoch"])
        if state.get("finished"):
            self.reader._progress = Progress(state["epoch"] - 1, END)
        if state["position"]:
            warnings.warn(
                f"epoch {state['epoch']} starts again, since an iterable sampler's order cannot be "
                "had twice; to resume exactly, use shuffle or a function from the epoch to indices",
                RuntimeWarning,
                stacklevel=2,
            )

    def _convert(self, step: Any) -> Any:
        device = next(iter(batches_of(step))).device
        if device == "cpu":
            return self._pack(step, self._on_host, torch.as_tensor)
        require_torch_gpu(torch, device)
        # Leaving a PyTorch stream makes a context on the GPU that was current before it.
        with Gpu(device).calls("copy a batch"):
            return self._copy(step, device)

    def _copy(self, step: Any, device: str) -> Any:
        # On a stream of their own, the copies wait for none of the caller's work.
        current, copies = torch.cuda.current_stream(device), _copy_stream(device)

        def owned(tensor: Any) -> Any:
            copy = tensor.to(device, copy=True)
            copy.record_stream(current)
            return copy

        with torch.cuda.stream(copies):
            packed = self._pack(
                step, lambda a: owned(a.torch()), lambda array: owned(torch.as_tensor(array))
            )
        copies.synchronize()
        return packed

    def _pack(self, step: Any, tensor: _Convert, beside: _Convert) -> Any:
        batches: list[Batch] = list(batches_of(step))
        listed = self._listed or [batch._origin.offsets is not None for batch in batches]
        made = [
            [tensor(sample) for sample in batch] if as_list else tensor(batch)
            for batch, as_list in zip(batches, listed, strict=True)
        ]
        tensors: Any = tuple(made) if isinstance(step, tuple) else made[0]
        if isinstance(step, dict):
            tensors = dict(zip(step, made, strict=True))
        more = [beside(batches[0].valid)] if self._with_valid else []
        more += [beside(batches[0].indices)] if self._with_indices else []
        return (tensors, *more) if more else tensors

    def _on_host(self, array: Any) -> Any:
        return array.torch().pin_memory() if self._pins else array.torch()


@functools.cache
def _copy_stream(device: str) -> Any:
    return torch.cuda.Stream(device, priority=-1)


def _check_others(others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if name not in _REFUSED:
            raise TypeError(f"DataLoader() got an unexpected keyword argument {name!r}")
        honoured, remedy = _REFUSED[name]
        if value != honoured:
            raise TypeError(f"{name}={value!r} cannot be honoured; {remedy}")


def _exclude(name: str, other: str, value: object) -> None:
    if value is not None:
        raise ValueError(f"{name} sets {other}, so give only one of them")
