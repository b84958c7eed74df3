"""One rank of a job: ``rank_program.py gloo|mpi FOLDER RUN``. It logs every step as JSON.

The run "first" reads one epoch whole, saves a checkpoint in the next, and is killed a little
later. Any other run resumes that checkpoint.
"""

import ctypes
import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import npystream as ns

BATCH_SIZE, SAVED_AFTER, KILLED_AFTER = 5, 3, 5


@contextmanager
def gloo():
    import torch
    import torch.distributed as dist

    def all_reduce(number):
        total = torch.tensor(number)
        dist.all_reduce(total)
        return int(total)

    dist.init_process_group("gloo")
    del os.environ["RANK"]  # leaves torch.distributed as the only one to ask
    yield dist.get_rank(), all_reduce
    dist.destroy_process_group()


@contextmanager
def mpi():
    lib = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    long, add, world = (
        ctypes.byref(ctypes.c_char.in_dll(lib, f"ompi_mpi_{name}"))
        for name in ("long", "op_sum", "comm_world")
    )

    def all_reduce(number):
        mine, total = ctypes.c_long(number), ctypes.c_long()
        lib.MPI_Allreduce(ctypes.byref(mine), ctypes.byref(total), 1, long, add, world)
        return total.value

    rank = ctypes.c_int()
    lib.MPI_Init(None, None)
    lib.MPI_Comm_rank(world, ctypes.byref(rank))
    yield rank.value, all_reduce
    lib.MPI_Finalize()


def main(backend, folder, run):
    source, checkpoint = ns.Rows(folder / "data"), folder / "checkpoint.json"
    reader = ns.Reader(
        source, batch_size=BATCH_SIZE, shuffle=True, shard="auto", last="pad", device="cpu"
    )
    with backend() as (rank, all_reduce), open(folder / f"{run}-{rank}.log", "w", 1) as log:
        assert reader.shard[0] == rank
        if run != "first":
            reader.load_state_dict(json.loads(checkpoint.read_text()))
        for _ in range(2):
            for step, batch in enumerate(reader, 1):
                values = batch.data[batch.valid].tolist()
                entry = {"epoch": batch.epoch, "step": step, "values": values}
                print(json.dumps(entry | {"total": all_reduce(sum(values))}), file=log)
                if run == "first" and batch.epoch == 1 and rank == 2:
                    if step == SAVED_AFTER:
                        checkpoint.write_text(json.dumps(reader.state_dict()))
                    if step == KILLED_AFTER:
                        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main({"gloo": gloo, "mpi": mpi}[sys.argv[1]], Path(sys.argv[2]), sys.argv[3])
