"""Why a script or a test that passes on the stock storages fails on ours."""

import re

UNKNOWN = "unknown"

# Patterns for "name: error". Where the error alone could hide a fault, they name the test too.
CAUSES = {
    "the test uses a private attribute of a stock part": [
        "no attribute '_(sum_tree|sample_count|generation|auto_cleanup|cleaned_up)'",
        "property '_(cursor|len)' of 'Shared.* has no setter",
        r"test_slice_sampler_prioritized#.*assert \{\} ",
        "test_slice_sampler_auto_traj_key_.*assert True is False",
        "test_prb_update_max_priority#.*not 'NoneType'",
        "prioritized_rb_multiproc_writes#.*assert 0 == 8",
        "test_storage_mutation_revision_for_buffer_write_paths#.*assert 7 == ",
        "test_cleanup_registry#.* in set",
        r"update_at_\(\) should have been called",
        r"test_cache_rebuilds_after_.*\(-1, None, False\)",
        "test_state_dict_round_trip#.*'_her' in",
        "dumps_restores_cursor#.*no attribute 'clone'",
        r"test_rb_indexing#.*isinstance\(SharedWriter\(\), RoundRobinWriter",
    ],
    'generations are always tracked, so samples have `"index_generation"`': [
        "(test_rb_multidim|test_storage_state_dict|without_rep_state_dict)#.*index_generation",
        "rb_tutorial: .*has keys {'index_generation'}",
        "TestWriterGeneration.*(tracks_generations|'index_generation' not in)",
        "test_empty_preserves_unwritten_sentinel#.*not equal",
        "test_capability_error_without_generation_tracking#.*DID NOT RAISE",
    ],
    "a checkpoint has our own format, with no hooks and no prefetched batches": [
        "the priorities are in the storage's checkpoint",
        "a checkpoint hook is not supported",
        "state_dict.*KeyError: '(_writer|max_sample_count)'",
        r"test_rng_state_dict#.*'_rng'",
        "test_replay_buffer_prefetch_dumps_roundtrip#.*torch.equal",
    ],
    "a queue gives rows out in order, in full batches, with `ndim=1`": [
        "can never fit a queue",
        "a queue needs ndim=1",
        "consume_state_dict_preserves_free_slots#.*At index 0 diff",
    ],
    "a list of arrays of different shapes needs `ragged=`": ["is ragged; pad its items"],
    "a write with a missing key or another shape is refused": [
        r"TestMultiProc.*column \('next', 'reward'\) is missing",
        "(inplace_writing_ndim|test_multidim_storage_).*nothing is broadcast",
    ],
    "`storage.set` cannot write past the rows": ["lazystack_2d_storage#.*write a row first"],
    "the test expects an error or a warning where ours works": [
        "(test_storage_dumps_loads|test_unknown_key_raises|test_invalid_shape_or_d).*DID NOT RAISE",
        "test_shared_init_reconciles_non_cpu_device#.*DID NOT WARN",
        "test_error_noninit#.*assert 10 == 20",
    ],
    "`scratch_dir` itself is neither removed nor checked for old files": [
        "test_existsok_lazymemmap#.*DID NOT RAISE",
        "test_cleanup_(explicit_scratch_dir|subprocess|signal_interrupt)#.*assert not True",
    ],
    "`torch.compile` does not trace the storage": [
        "test_compilable_storage_set_fullgraph#.*Unsupported",
        "test__rand_given_ndim_recompile#.*Excessive recompilations",
    ],
    "`stats()`: a delayed buffer is built at once, and `storage.set` counts as a write": [
        "test_stats_does_not_initialize_buffer#.*assert True is False",
        "test_stats_with_non_counting_writer#.*assert 10 == 0",
    ],
    "padded slices always have a mask": [r"all_long_trajs_no_mask#.*'mask'\) not in"],
    "a dotted `version_key` raises `KeyError`, not `ValueError`": [
        "test_dotted_version_key_rejected#.*KeyError"
    ],
}


def cause_of(name, error):
    for cause, patterns in CAUSES.items():
        if any(re.search(pattern, f"{name}: {error}") for pattern in patterns):
            return cause
    return UNKNOWN
