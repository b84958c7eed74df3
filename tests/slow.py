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
    cli/test_cli_bench.py::test_the_plot_shows_the_ceilings
    cli/test_cli_chunked.py::test_bench_imports_filters_*
    cli/test_cli_chunked.py::test_bench_runs_alone_without_zarr_python
    cli/test_cli_chunked.py::test_bench_tunes_*
    cli/test_cli_chunked.py::test_inspect_names_the_missing_extras_*
    cli/test_cli_folders.py::test_every_remedy_of_bench_leads_to_a_verified_run
    cli/test_cli_folders.py::test_ragged_samples_are_verified
    cli/test_cli_folders.py::test_what_inspect_ends_with_runs
    cli/test_cli_folders.py::test_windows_of_chunks_are_cast_and_tuned
    datasets/order/test_order.py::test_ranks_share_each_epoch_exactly_and_stay_in_it
    datasets/order/test_resume.py::test_any_ranks_state_restores_any_world
    datasets/order/test_resume.py::test_every_step_resumes_in_a_fresh_process_*
    datasets/test_rows.py::test_there_may_be_more_files_than_descriptors
    differential/test_differential.py::test_a_random_case_agrees_with_numpy_on_a_gpu
    dtypes/test_dtypes.py::test_each_type_is_exact_in_every_layout
    dtypes/test_dtypes.py::test_other_programs_files_give_what_numpy_gives
    engine/reader/test_transform.py::test_returning_the_batch_changes_nothing_for_any_kind_of_*
    engine/scheduling/test_upload.py::test_long_headers_are_parsed_by_the_usual_workers
    engine/test_growth.py::test_the_lines_that_run_grow_with_the_work
    gpu/test_contexts.py::test_using_gpu_1_makes_no_context_on_gpu_0
    gpu/test_exit.py::*
    gpu/test_fences.py::test_no_thread_of_ours_is_inside_cuda_*
    gpu/test_loader_copies.py::*
    gpu/test_steady_state.py::test_a_ragged_pass_that_fills_its_budget_does_not_keep_allocating
    gpu/test_steady_state.py::test_idle_memory_goes_back_after_the_last_pass_and_not_before
    io/formats/test_archives.py::test_every_member_in_the_corpus_matches_numpy
    io/formats/test_hdf5.py::test_every_dataset_in_the_corpus_matches_h5py
    io/formats/test_hdf5_chunks.py::test_a_wasteful_shuffle_warns_and_gives_the_blocks_that_fit
    io/formats/test_hdf5_faults.py::test_damage_is_refused_by_name_*
    io/formats/test_limits.py::test_refusal_takes_*
    io/formats/test_npy.py::test_hostile_header_gets_a_short_typed_refusal
    io/formats/test_npz.py::test_the_corpus_agrees_with_numpy
    io/formats/test_properties.py::test_a_mutated_*
    io/formats/test_zarr_limits.py::test_refusal_takes_*
    io/formats/test_zarr_properties.py::test_every_array_of_other_writers_is_read
    io/native/test_cut_files.py::test_a_cut_in_mid_pass_*
    io/native/test_mapping.py::test_a_file_that_only_just_fits_is_mapped_though_two_threads_want_*
    io/native/test_mapping.py::test_a_mapping_lasts_from_pass_to_pass_and_goes_when_the_reader_*
    io/native/test_other_bus_errors.py::*
    io/native/test_plan_arguments.py::test_random_plans_give_what_strided_arrays_hold
    io/native/test_plan_arguments.py::test_randomly_spoiled_plans_*
    io/native/test_plan_reads.py::test_every_way_of_reading_gives_what_np_load_does
    io/native/test_read_loop.py::test_the_c_loop_meets_the_same_faults
    io/reading/test_selection.py::test_samples_over_16_mib_are_whole
    io/storage/test_python_loop.py::test_the_python_loop_is_logged_once
    io/storage/test_remote.py::test_exit_waits_for_a_client_thread_*
    io/storage/test_remote.py::test_the_commands_take_a_url
    io/storage/test_signed_urls.py::test_a_forked_child_is_refused_*
    io/storage/test_signed_urls.py::test_a_host_is_looked_up_after_the_main_thread_has_ended
    io/storage/test_signed_urls.py::test_connections_do_not_grow_with_the_signatures
    remedies/test_remote.py::test_a_certificates_authority_is_passed
    remedies/test_remote.py::test_a_forked_child_is_spawned_instead
    remedies/test_remote.py::test_the_missing_package_is_installed
    stress/test_determinism.py::test_each_step_saved_with_prefetch_full_*
    stress/test_determinism.py::test_the_hash_seed_does_not_change_the_committed_order
    stress/test_exit.py::test_a_program_may_end_without_closing_anything
    stress/test_exit.py::test_a_signal_ends_a_program_whose_read_is_stuck
    stress/test_exit.py::test_ctrl_c_at_every_call_leaves_the_reader_usable
    stress/test_write_faults.py::test_a_file_system_that_takes_no_more_leaves_the_old_file
    stress/test_write_faults.py::test_a_kill_at_each_system_call_*
    stress/test_write_faults.py::test_leaving_during_each_system_call
    test_docs.py::test_the_examples_run
    test_examples.py::test_ptychography_keeps_the_lit_positions_and_each_scan_on_one_side
    test_service.py::test_a_signal_may_have_any_length
    test_service.py::test_each_of_200_requests_*
    test_service.py::test_requests_in_flight_at_sigterm_are_answered
    test_service.py::test_slow_uploads_and_slow_answers_time_out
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
