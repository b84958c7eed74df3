"""The tests that `make test` leaves to `make test-wide`, so that it ends within three minutes.

Paths are relative to this folder, and ``*`` is a wildcard. ``pytest --durations=50`` finds
candidates. A new test may instead carry ``@pytest.mark.slow`` itself.
"""

from collections import Counter
from fnmatch import fnmatchcase

STRIDE = 5
"""It shares no factor with the two devices or the three event loops, so each of them is met."""

SWEEPS = """
    cli/test_cli_bench.py
    cli/test_cli_chunked.py
    datasets/*
    differential/*
    dtypes/test_dtypes.py
    engine/*
    gpu/*
    io/*
    memory/test_cuda.py
    stress/*
    test_cudasim.py
    test_memo.py
""".split()
"""Files in which, of a test with more than `STRIDE` cases, only every `STRIDE`th case is quick."""

WHOLE = """
    cli/test_cli_chunked.py::test_bench_imports_filters_*
    cli/test_cli_chunked.py::test_bench_tunes_*
    cli/test_cli_chunked.py::test_inspect_names_the_missing_extras_*
    datasets/order/test_resume.py::test_every_step_resumes_in_a_fresh_process_*
    datasets/test_rows.py::test_there_may_be_more_files_than_descriptors
    engine/test_growth.py::test_the_lines_that_run_grow_with_the_work
    gpu/test_contexts.py::test_using_gpu_1_makes_no_context_on_gpu_0
    gpu/test_exit.py::*
    gpu/test_fences.py::test_no_thread_of_ours_is_inside_cuda_*
    gpu/test_loader_copies.py::*
    io/formats/test_archives.py::test_every_member_in_the_corpus_matches_numpy
    io/formats/test_hdf5.py::test_every_dataset_in_the_corpus_matches_h5py
    io/formats/test_hdf5_faults.py::test_damage_is_refused_by_name_*
    io/formats/test_limits.py::test_refusal_takes_*
    io/formats/test_npz.py::test_the_corpus_agrees_with_numpy
    io/formats/test_properties.py::test_a_mutated_*
    io/formats/test_zarr_limits.py::test_refusal_takes_*
    io/formats/test_zarr_properties.py::test_every_array_of_other_writers_is_read
    io/native/test_cut_files.py::test_a_cut_in_mid_pass_*
    io/native/test_other_bus_errors.py::*
    io/native/test_plan_arguments.py::test_random_plans_give_what_strided_arrays_hold
    io/native/test_plan_arguments.py::test_randomly_spoiled_plans_*
    io/native/test_read_loop.py::test_the_c_loop_meets_the_same_faults
    io/storage/test_remote.py::test_exit_waits_for_a_client_thread_*
    io/storage/test_remote.py::test_the_commands_take_a_url
    io/storage/test_signed_urls.py::test_a_forked_child_is_refused_*
    io/storage/test_signed_urls.py::test_a_host_is_looked_up_after_the_main_thread_has_ended
    io/storage/test_signed_urls.py::test_connections_do_not_grow_with_the_signatures
    remedies/test_remote.py::test_a_forked_child_is_spawned_instead
    remedies/test_remote.py::test_the_missing_package_is_installed
    stress/test_determinism.py::test_each_step_saved_with_prefetch_full_*
    stress/test_determinism.py::test_the_hash_seed_does_not_change_the_committed_order
    stress/test_exit.py::test_a_program_may_end_without_closing_anything
    stress/test_exit.py::test_a_signal_ends_a_program_whose_read_is_stuck
    stress/test_write_faults.py::test_a_kill_at_each_system_call_*
    test_service.py::test_each_of_200_requests_*
""".split()
"""Tests that are slow in every case."""


def _matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def slow_among(items):
    """Yield those of pytest's items that the lists name."""
    names = [item.nodeid.partition("[")[0].removeprefix("tests/") for item in items]
    cases, seen = Counter(names), Counter()
    for item, name in zip(items, names, strict=True):
        is_sweep = cases[name] > STRIDE and _matches(name.partition("::")[0], SWEEPS)
        if (is_sweep and seen[name] % STRIDE) or _matches(name, WHOLE):
            yield item
        seen[name] += 1
