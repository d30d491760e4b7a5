"""Each guarantee's test fails when its protection is removed from a copy of the source."""

import pytest

from tests.builds import ROOT, build, compile_objects, copy_project, run_tests
from tests.explorer.program import Explorer

STEPS = "native/test_steps.py::test_"
STRESS = "ring/test_stress.py::test_"
SAMPLING = "native/test_sampling_steps.py::test_"
DEATHS = "native/test_deaths.py::test_"
ARENA = "native/test_arena_steps.py::test_"
RANKING = "native/test_ranking_steps.py::test_"
SIGNALS = "net/zeromq/test_signals.py::test_"

# What is removed: (file, its text, the replacement, a test that must then fail).
REMOVALS = {
    "G1 commit by compare-and-swap": (
        "_native/protocol/write.c",
        "return atomic_compare_exchange_strong(&control->commit, &base,",
        "return 1 | atomic_exchange(&control->commit,",
        STEPS + "paused_append_blocks_nobody_and_goes_on[marked]",
    ),
    "G1 spare descriptor": (
        "_native/protocol/write.c",
        "journal_of(base) == j && descriptor_of(base) == 0",
        "0",
        STEPS + "descriptor_that_the_word_names_is_not_rewritten",
    ),
    "G2 floor check": (
        "_native/protocol/read.c",
        "row->ticket < now.floor",
        "false",
        STEPS + "reader_that_is_lapped_returns_the_new_row",
    ),
    "G2 floor check, under load": (
        "_native/protocol/read.c",
        "row->ticket < now.floor",
        "false",
        STRESS + "kills_and_pauses_on_a_small_ring",
    ),
    "G2 borrowed values are checked after their copy": (
        "_native/protocol/arena_read.c",
        "return ~pile->lowest >= now.tail;",
        "return true;",
        "replay/test_ragged.py::test_values_overwritten_as_they_are_gathered_are_read_again",
    ),
    "G2 a group's members are those that were chosen": (
        "replay/samplers/offers.py",
        "is_intact & self.still_fit(offer, tensors)",
        "is_intact | True",
        "replay/samplers/test_groups.py::test_group_replaced_after_its_choice_is_chosen_anew",
    ),
    "G2 stamps": (
        "_native/protocol/read.c",
        "now.edits != view->state.edits &&",
        "false &&",
        STEPS + "reader_never_mixes_two_edits",
    ),
    "G2 journal check": (
        "_native/protocol/read.c",
        "row->pending && !is_pending(control, row->pending->word)",
        "false",
        STEPS + "reader_notices_that_its_journal_was_reused",
    ),
    "G2 waiting for a writer of the same slots": (
        "_native/protocol/write.c",
        "other->change.kind == APPEND) return BLOCKED;",
        "other->change.kind == APPEND) return DONE;",
        STEPS + "blocked_writer_sleeps_then_goes_on[finish]",
    ),
    "G2 conditional edits": (
        "_native/protocol/write.c",
        "> request->since) return CONFLICT;",
        "> request->since) return DONE;",
        STRESS + "no_conditional_edit_is_lost",
    ),
    "G2 pool: holders of a storage": (
        "tensors/pool.py",
        "self.users, holders,",
        "self.users,",
        "tensors/test_samples.py::test_memory_that_is_held_in_any_way_is_left_alone[uniform-storage]",
    ),
    "G2 pool: moved memory": (
        "tensors/pool.py",
        ", *map(partial, changes)",
        "",
        "tensors/test_samples.py::test_memory_that_went_to_another_process_is_left_alone[uniform]",
    ),
    "G2 pool: checking after taking": (
        "tensors/pool.py",
        "if memory.state() == memory.when_alone:",
        "if True:",
        "tensors/test_samples.py::test_threads_never_get_the_same_memory[uniform]",
    ),
    "G2 every thread's outcome": (
        "_native/protocol/read_parallel.c",
        " && share->done == share->gather.count",
        "",
        "tensors/test_samples.py::test_large_read_fails_whichever_thread_meets_a_dead_slot[200]",
    ),
    "G3 the mark": (
        "_native/protocol/write.c",
        "if (atomic_load(status) == unmarked)",
        "if (false)",
        STEPS + "killed_append_is_whole_or_absent[committed]",
    ),
    "G3 recovery": (
        "_native/protocol/write.c",
        "if (status & COMMITTED || without_phase(status) == named)",
        "if (false)",
        STEPS + "killed_append_is_recovered_by_the_next_write[copying]",
    ),
    "G3 the mutex's early mark": (
        "_native/system/os.c",
        "PTHREAD_MUTEX_ROBUST",
        "PTHREAD_MUTEX_STALLED",
        DEATHS + "mark_frees_the_journal_before_the_tokens_lock_has_gone",
    ),
    "G3 the token's lock": (
        "_native/system/os.c",
        "if (range.l_type == F_UNLCK) return 0;",
        "",
        DEATHS + "writer_whose_memory_is_reaped",
    ),
    "G3 a forked child drops its parent's tokens": (
        "_native/protocol/token.c",
        "unlock_list, drop_inherited)",
        "unlock_list, unlock_list)",
        DEATHS + "writer_whose_forked_child_lives_on",
    ),
    "G4 a handle knows its own token": (
        "_native/protocol/token.c",
        "number == atomic_load(&own->number)",
        "false",
        DEATHS + "writer_in_another_thread_of_the_handle_is_alive",
    ),
    "G4 reading from journals": (
        "_native/protocol/read.c",
        "if (staged < 0) continue;",
        "continue;",
        STEPS + "paused_append_blocks_nobody_and_goes_on[committed]",
    ),
    "G5 shape check": (
        "layout/values/backend.py",
        "if array.shape != shape:",
        "if False:",
        "layout/test_input.py::test_bad_batch_names_its_key_and_changes_nothing[wrong shape]",
    ),
    "G6 a random stream for each copy": (
        "replay/engine/generators.py",
        "{store.new_seed()}",
        "",
        "replay/test_routes.py::test_no_two_handles_draw_the_same_stream",
    ),
    "G7 reserving": (
        "shm/reserve.py",
        "os.posix_fallocate(fd, offset, length)",
        "os.ftruncate(fd, size)",
        "shm/test_reserve.py::test_every_byte_is_reserved_at_once",
    ),
    "G7 sweeping": (
        "shm/folder.py",
        "if pattern.fullmatch(entry) and parent / entry not in kept:",
        "if False:",
        "shm/test_lifetime.py::test_next_buffer_frees_what_killed_processes_left",
    ),
    "G8 waking": (
        "_native/protocol/write.c",
        "sound_alarm(ring->control, &state, request->kind);",
        "",
        "ring/test_waits.py::test_waiter_is_woken_rather_than_left_to_look_again",
    ),
    "G8 ending the thread of batches": (
        "replay/loading/prefetch.py",
        "cancellation.is_cancelled = True\n        requests.put(None)\n        at_exit()",
        "at_exit()",
        "runtime/test_signals.py::test_ctrl_c_ends_the_thread_of_batches[leave_early]",
    ),
    "G8 waking a blocked writer": (
        "_native/protocol/write.c",
        "announce(ring->control);",
        "",
        STEPS + "blocked_writer_sleeps_then_goes_on[finish]",
    ),
    "G9 private folders": (
        "shm/folder.py",
        "0o700",
        "0o777",
        "shm/test_access.py::test_nothing_is_open_to_other_users_whatever_the_umask",
    ),
    "G9 file sizes": (
        "_native/system/os.c",
        "(size_t)file.st_size >= *needed",
        "true",
        "ring/test_damage.py::test_file_cut_short_or_missing",
    ),
    "slices: one writer each": (
        "_native/sampling/index.c",
        ".stream = stream,",
        ".stream = 0 * stream,",
        "ring/test_index.py::test_each_thread_writes_its_own_episodes",
    ),
    "slices: drawing anew after an overwrite": (
        "_native/sampling/sample.c",
        "if (replaced ||",
        "if (false ||",
        SAMPLING + "slice_that_loses_a_step_after_its_draw_is_drawn_anew",
    ),
    "slices: drawing anew after an edit": (
        "_native/sampling/sample.c",
        "now.edits != index->edits",
        "false",
        SAMPLING + "slice_that_an_edit_splits_after_its_draw_is_drawn_anew",
    ),
    "priorities: an update outlasts a slow append": (
        "_native/sampling/priority.c",
        "!has_tag(seen, generation) && ",
        "",
        SAMPLING + "priorities_appear_with_their_rows[committed-finish]",
    ),
    "priorities: updating by compare-and-swap": (
        "_native/sampling/priority.c",
        "!atomic_compare_exchange_weak(word, &seen, tagged(generation, priority))",
        "0 * atomic_exchange(word, tagged(generation, priority))",
        SAMPLING + "update_that_is_overtaken_leaves_the_new_row_alone",
    ),
    "priorities: rescanning at a gap in the log": (
        "_native/sampling/index.c",
        "if (!(followed = entry >= 0)) break;",
        "if (entry < 0) continue;",
        SAMPLING + "update_whose_log_entry_comes_late_is_not_missed",
    ),
    "priorities: the rolling rescan": (
        "_native/sampling/index.c",
        "if (outcome == DONE) outcome = rescan_some(ring, &view, index);",
        "",
        SAMPLING + "killed_learner_leaves_old_or_new_priorities_and_indexes_agree[updated]",
    ),
    "priorities: forgetting rows that went meanwhile": (
        "_native/sampling/index.c",
        "forget_below(view.table, index, now.floor);",
        "",
        SAMPLING + "row_replaced_as_an_index_catches_up_does_not_count_as_the_lightest",
    ),
    "ranking: a late update checks the generation": (
        "_native/sampling/priority.c",
        "generation_of(ring, view, cell, lap_of(table, generation)) != generation",
        "false",
        RANKING + "update_that_is_overtaken_leaves_the_new_row_alone[None]",
    ),
    "episodes: checking generations after locating": (
        "rows/episodes.py",
        "found.reshape(cells.shape) == generations",
        "found.reshape(cells.shape) >= generations",
        "replay/test_units.py::test_sequence_that_loses_a_step_after_it_is_located_is_drawn_anew",
    ),
    "network: a new stream after a lost write": (
        "net/client/connection.py",
        "self._lost = max(self._lost, last)",
        "pass",
        "rpc/test_faults.py::test_steps_after_a_write_of_unknown_outcome_continue_no_episode",
    ),
    "network: the receipt": (
        "_native/protocol/write.c",
        "if (mark < request->mark) return DONE;",
        "return DONE;",
        STEPS + "append_that_is_sent_again_after_a_kill_goes_in_once[committed]",
    ),
    "network: waiting for a receipt's append": (
        "_native/protocol/write.c",
        "view->pending[p].change.receipt == request->receipt",
        "false",
        STEPS + "append_that_is_sent_again_during_a_pause_goes_in_once[copying]",
    ),
    "network: a flush wakes the sender": (
        "net/client/pipeline.py",
        "self._wake_sender()  # a signal may have come before put() did so",
        "pass",
        SIGNALS + "flush_in_a_handler_wakes_an_idle_sender",
    ),
    "network: no write follows a lost one": (
        "net/client/pipeline.py",
        "write.last_failure is not failure",
        "False",
        SIGNALS + "write_that_is_queued_as_an_earlier_one_fails_is_dropped_too",
    ),
    "network: one sender": (
        "net/client/pipeline.py",
        "if lock.acquire(blocking=False):",
        "if True:",
        SIGNALS + "second_sender_that_ctrl_c_causes_sends_nothing",
    ),
    "network: closing is not interrupted": (
        "net/server/server.py",
        "uninterrupted(self._close)",
        "self._close()",
        SIGNALS + "ctrl_c_in_serving_waiting_or_closing",
    ),
    "network: clients wait for a closed server": (
        "net/server/router.py",
        "key in list(self._closed)",
        "False",
        "net/zeromq/test_restarts.py::test_client_waits_for_a_closed_server_whose_port_still_answers"
        "[True]",
    ),
    "network: the receipt in the extension's answer": (
        "_native/net/answer.c",
        "set_receipt(&request, writer,",
        "set_receipt(&request, 0,",
        "net/zeromq/test_workers.py::test_write_whose_worker_dies_before_it_replies_goes_in_once",
    ),
    "network: the extension checks the values that it borrowed": (
        "_native/net/answer.c",
        "return is_intact(served->ring, &values->pile);",
        "return true;",
        "net/test_answers.py::test_values_overwritten_before_they_are_copied_are_not_sent",
    ),
    "queue: the extension gives only rows that it has claimed": (
        "_native/sampling/queue.c",
        "return reply.is_committed;",
        "return true;",
        "net/test_answers.py::test_rows_that_another_reader_has_taken_meanwhile_are_not_sent",
    ),
    "network: the extension lets go of a closed server's ring": (
        "net/server/listener.py",
        'self._inner.send(b"")\n                self._heard.get()',
        "pass",
        "net/zeromq/test_workers.py::test_objects_share_the_workers_and_leave_one_by_one[1]",
    ),
    "network: reused memory": (
        "ring/packed.py",
        " and sys.getrefcount(spare) == _alone()",
        "",
        "net/test_answers.py::test_reused_memory_is_never_that_of_a_live_array",
    ),
    "episodes: an edit that changes a flag is noted": (
        "_native/protocol/journal.c",
        "column->width)) return false;",
        "column->width)) return true;",
        "replay/test_native_edits.py::test_only_an_edit_that_changes_a_flag_makes_samplers_rebuild",
    ),
    "network: spare descriptors": (
        "net/server/listener.py",
        "resources.free_descriptors() < _reserve()",
        "False",
        "net/zeromq/test_resources.py::test_full_server_says_so_serves_its_clients_and_recovers",
    ),
    "arena: the barrier": (
        "_native/protocol/arena_plan.c",
        "change->lowest < now->barrier",
        "false",
        ARENA + "paused_writer_shares_no_frame_that_has_gone[staged]",
    ),
    "arena: a reader checks the tail": (
        "_native/protocol/arena_read.c",
        "row->lowest < now.tail",
        "false",
        ARENA + "reader_whose_bytes_are_used_again_reads_the_new_row",
    ),
    "arena: a paused writer keeps its block": (
        "_native/protocol/arena_blocks.c",
        "if (reuses && (*awaited = copying_to(ring->control, view, oldest))) return BLOCKED;",
        "",
        ARENA + "writer_waits_for_a_paused_copy_to_its_bytes",
    ),
    "arena: bytes that are being copied are not shared": (
        "_native/protocol/arena_journal.c",
        "copies_to(&view->pending[p].change.arena, position, position + value->length)",
        "false",
        ARENA + "bytes_that_are_not_yet_written_are_not_shared",
    ),
    "arena: frames of a batch are compared": (
        "_native/values/encode.c",
        "memcmp(known->data + done, fresh->data + done, bytes) != 0",
        "false",
        "replay/test_dedup.py::test_frames_that_differ_in_one_bit_stay_apart",
    ),
    "arena: a queue's budget": (
        "_native/protocol/arena_plan.c",
        "if (overfills_queue(&plan, request)) return FULL;",
        "",
        "replay/test_arena.py::test_queue_waits_for_its_heap_size_and_loses_nothing",
    ),
    "arena: a late column's is mapped before any commit": (
        "_native/protocol/write.c",
        "request->rows ? request->late : view.late",
        "request->rows ? request->late : MAX_LATE",
        ARENA + "operation_of_a_process_that_lacks_the_arena_keeps_its_state",
    ),
    "checkpoints: noticing that writers have come round": (
        "checkpoint/save.py",
        "if chunk.lapped:",
        "if False:",
        "checkpoint/test_live.py::test_checkpoint_beside_a_busy_writer_is_an_unbroken_run[None]",
    ),
    "checkpoints: a signal handler shares its thread's lock": (
        "shm/file_lock.py",
        "if thread == threading.get_ident() and",
        "if False and",
        "runtime/test_signals.py::test_save_in_a_handler_interrupts_a_save_to_the_same_folder",
    ),
    "checkpoints: noticing a replacement": (
        "checkpoint/files.py",
        "if _identity(self.folder) != self._identity:",
        "if False:",
        "checkpoint/test_file_systems.py::"
        "test_checkpoint_that_is_replaced_under_an_unlocked_load_mixes_no_rows",
    ),
    "resuming: waiting for the one load": (
        "ring/local/opening.py",
        "if lock := self._lock():",
        "if lock := None:",
        "checkpoint/test_resume.py::test_others_wait_for_the_one_load",
    ),
    "migration: running alone": (
        "shm/folder.py",
        "if try_lock(self._hold.fd, fcntl.LOCK_EX):",
        "if True:",
        "ring/test_migration.py::test_buffer_that_the_earlier_release_holds_is_refused_and_unchanged",
    ),
    "disks: the mark of a user": (
        "ring/local/durability.py",
        "folder.mark_in_use()",
        "",
        "ring/test_disk.py::test_live_buffer_is_not_taken_for_a_rebooted_one",
    ),
    "forks: every hook runs": (
        "runtime/hooks.py",
        "reversed(list(_watched.items())):\n            hooks.callback(hook, instance)",
        "list(_watched.items()):\n            hook(instance)",
        "runtime/test_forks.py::test_failing_fork_hook_skips_no_other",
    ),
    "G9 the token": (
        "net/server/listener.py",
        "wire.ADMITTED if is_right else wire.REFUSED",
        "wire.ADMITTED",
        "net/zeromq/test_access.py::test_wrong_token_is_refused[False]",
    ),
    "hogwild: counting in one instruction": (
        "_native/bindings/module.c",
        "!atomic_compare_exchange_weak(word, &seen, sum)",
        "(sched_yield(), *word = sum, false)",
        "hogwild/test_counter.py::test_exactly_one_worker_crosses_each_multiple",
    ),
    "hogwild: private gradients": (
        "hogwild/optimizers.py",
        "on_one_thread(grad.clone)",
        "grad",
        "hogwild/test_optimizers.py::test_gradients_and_settings_stay_in_each_process[True-fork]",
    ),
    "hogwild: checking a pull": (
        "_native/protocol/read.c",
        "row->ticket < now.floor",
        "false",
        "hogwild/test_parameters.py::test_pull_that_is_overtaken_midway_mixes_no_versions",
    ),
    "limits: the bound in the commit": (
        "_native/protocol/write.c",
        "count > request->bound ||",
        "",
        SAMPLING + "claim_that_is_overtaken_is_refused",
    ),
}


def swapped(file, first, second):
    return file, first + second, second + first


# What the explorer must notice: (file, its text, the replacement).
EXPLORED_REMOVALS = {
    **{
        protection: REMOVALS[protection][:3]
        for protection in (
            "G1 commit by compare-and-swap",
            "G1 spare descriptor",
            "G2 floor check",
            "G2 stamps",
            "G2 journal check",
            "G2 waiting for a writer of the same slots",
            "G2 conditional edits",
            "G3 the mark",
            "G3 recovery",
            "G4 reading from journals",
        )
    },
    "G2 stamping before an edit's copy": (
        "_native/protocol/journal.c",
        "if (change->kind == EDIT) stamp_slots(table, word, change, journal);",
        "",
    ),
    "G2 reading the commit word again": (
        "_native/protocol/view.c",
        "if (again == word) return word;",
        "return word;",
    ),
    "G2 reading a status again": (
        "_native/protocol/view.c",
        "if (!is_pending(control, pending->word)) continue;",
        "",
    ),
    "G2 checking an edit again after another": (
        "_native/protocol/write.c",
        "checked_at != view.state.edits",
        "false",
    ),
    "G2 readers scan a journal before a handle remembers it": swapped(
        "_native/protocol/write.c",
        "        raise_to(&ring->control->journals_used, j + 1);\n",
        "        atomic_store_explicit(&ring->last_journal, j, memory_order_release);\n",
    ),
    "G3 recovery reads the word first": swapped(
        "_native/protocol/write.c",
        "uint64_t named = atomic_load(&control->commit); /* the word first, then the mark */\n",
        "    uint64_t status = atomic_load(&control->status[j]);\n",
    ),
    "G3 marking by compare-and-swap": (
        "_native/protocol/write.c",
        "atomic_compare_exchange_strong(status, &unmarked, base | COMMITTED);",
        "atomic_store(status, base | COMMITTED);",
    ),
    "G3 finishing for a dead writer that is in the way": (
        "_native/protocol/write.c",
        "if (outcome == BLOCKED) outcome = see_finished(ring, other, reply);",
        "reply->value = other->word;",
    ),
    "G3 asking for the token": (
        "_native/protocol/owner.c",
        "return token_find(token, owner >> TOKEN_SHIFT, pid);",
        "return (*pid = 1);",
    ),
    "G4 believing a live token": ("_native/protocol/owner.c", "if (*holder) return BUSY;", ""),
    "G4 taking a journal by compare-and-swap": (
        "_native/protocol/owner.c",
        "!atomic_compare_exchange_weak(&journal->owner, &owner, own)",
        "0 * atomic_exchange(&journal->owner, own)",
    ),
    "G4 the count of holds": (
        "_native/protocol/owner.c",
        "(((owner | ARMED) + 1) & HOLD_BITS)",
        "0",
    ),
    "G4 a release keeps the count": ("_native/protocol/owner.c", "own & HOLD_BITS,", "0,"),
    "G4 a mark counts only once armed": ("_native/protocol/owner.c", "owner & ARMED && ", ""),
    "G4 arming only after locking": (
        "_native/protocol/owner.c",
        "(((owner | ARMED) + 1) & HOLD_BITS)",
        "(((owner | ARMED) + 2) & HOLD_BITS)",
    ),
    "G4 arming only if there is a mutex": (
        "_native/protocol/owner.c",
        "if (os_mutex_reset_and_lock(&journal->mutex))",
        "os_mutex_reset_and_lock(&journal->mutex);",
    ),
    "G4 unlocking the mutex": (
        "_native/protocol/owner.c",
        "if (own & ARMED) os_mutex_unlock(&journal->mutex);",
        "",
    ),
    "G4 a view leaves out later operations": (
        "_native/protocol/view.c",
        " && number_of(status) <= number_of(view->word)",
        "",
    ),
    "late columns: a commit checks their number": (
        "_native/protocol/write.c",
        "is_outgrown(ring->control, request->rows ? request->late : view.late)",
        "false",
    ),
    "late columns: an append zeroes those that it lacks": (
        "_native/protocol/journal.c",
        "(has_new_rows(request) || (integers && sources[integers - 1]))",
        "integers && sources[integers - 1]",
    ),
    "late columns: a read checks their number": (
        "_native/protocol/read.c",
        "return atomic_load(&control->late) > late;",
        "return false;",
    ),
    "late columns: a float clears its integer": (
        "_native/protocol/journal.c",
        "sources[integers - 1] = ZEROS;",
        "sources[integers - 1] = request->kind == APPEND ? ZEROS : NULL;",
    ),
    "late columns: a pending integer is read from its journal": (
        "_native/protocol/read.c",
        "row, table->columns[column].integers - 1)",
        "&(Row){row->position}, table->columns[column].integers - 1)",
    ),
    "arena: a commit checks the barrier": (
        "_native/protocol/arena_plan.c",
        "change->lowest < now->barrier",
        "false",
    ),
    "arena: only equal bytes are shared": (
        "_native/protocol/arena_journal.c",
        "memcmp(stored, value->data + done, length) != 0",
        "false",
    ),
    "arena: a base is capped by the barrier": (
        "_native/protocol/arena_journal.c",
        "base < change->arena.state.barrier ? base : change->arena.state.barrier",
        "base",
    ),
    "arena: a base covers shared frames": (
        "_native/protocol/arena_journal.c",
        "value->length && value->place < base",
        "value->place & RELATIVE && value->place < base",
    ),
    "arena: a read checks the tail": (
        "_native/protocol/arena_read.c",
        "row->lowest < now.tail",
        "false",
    ),
    "arena: a read of values checks their journal": (
        "_native/protocol/arena_read.c",
        " || has_left_its_journal(ring->control, row)",
        "",
    ),
    "arena: only blocks below the tail are used again": (
        "_native/protocol/arena_blocks.c",
        "end_of(oldest) <= view->arena_state.tail",
        "start_of(oldest) < view->arena_state.tail",
    ),
    "arena: a block that is being copied to is not used again": (
        "_native/protocol/arena_blocks.c",
        "if (reuses && (*awaited = copying_to(ring->control, view, oldest))) return BLOCKED;",
        "",
    ),
    "arena: a base in a reused journal is ignored": (
        "_native/protocol/arena_plan.c",
        "if (is_pending(plan->ring->control, pending->word)) return base;",
        "return base;",
    ),
    "arena: the tail waits for the sweep": (
        "_native/protocol/arena_plan.c",
        "if (ticket < arena->sweep) tail = least(tail, base_of(plan, arena->sweep));",
        "",
    ),
    "arena: its state belongs to the view's word": (
        "_native/protocol/view.c",
        "atomic_load(&ring->control->commit) != view->word",
        "false",
    ),
    "priorities: noticing that a journal was reused": (
        "_native/sampling/priority.c",
        "if (is_pending(ring->control, view->pending[p].word)) return DONE;",
        "return DONE;",
    ),
    "ranking: the old generation may be in a journal": (
        "_native/protocol/journal.c",
        "generation_of(ring, &view, slot, lap) - lap",
        "atomic_load(&stream_words(view.table)[slot])",
    ),
    "ranking: a commit checks the floor and cursor": (
        "_native/protocol/write.c",
        "state->floor != request->floor || state->cursor != request->cursor",
        "false",
    ),
    "ranking: drawing anew after a replacement": (
        "_native/sampling/sample.c",
        "index->weighed_rows[cell] != generation",
        "false",
    ),
    "ranking: a replaced row never has the default priority": (
        "_native/sampling/priority.c",
        "table->is_ranked ? finite_part(stored) : ",
        "",
    ),
    "queue: a use may still be in a journal": (
        "_native/protocol/uses.c",
        "if (pending->change.kind != CLAIM) continue;",
        "continue;",
    ),
    "queue: uses in a reused journal are ignored": (
        "_native/protocol/uses.c",
        "found > *uses && is_pending(ring->control, pending->word)",
        "found > *uses",
    ),
    "queue: a late count lowers none": (
        "_native/protocol/uses.c",
        "raise_to(word_of(table, ticket),",
        "atomic_store(word_of(table, ticket),",
    ),
    "network: the receipt comes before the status": (
        "_native/protocol/write.c",
        "outcome = leave_receipt(",
        "atomic_store(&ring->control->status[journal_of(word)], IDLE), outcome = leave_receipt(",
    ),
}


@pytest.mark.parametrize("protection", REMOVALS | EXPLORED_REMOVALS)
def test_protection_is_where_it_is_looked_for(protection):
    file, text, *_ = (REMOVALS | EXPLORED_REMOVALS)[protection]
    assert (ROOT / "trl_shared" / file).read_text().count(text) == 1


@pytest.fixture(scope="session")
def objects(tmp_path_factory):
    return compile_objects(tmp_path_factory.mktemp("objects"))


@pytest.mark.slow
@pytest.mark.parametrize("protection", REMOVALS)
def test_removal_is_noticed(objects, tmp_path, protection):
    file, text, replacement, test = REMOVALS[protection]
    source = copy_project(tmp_path) / "trl_shared" / file
    source.write_text(source.read_text().replace(text, replacement))
    if source.suffix == ".c":
        build(tmp_path, objects=objects)
    for _ in range(3):  # a race need not show in every run
        if "1 passed" not in (result := run_tests(tmp_path, f"tests/{test}")).stdout:
            break
    if "1 skipped" in result.stdout:
        pytest.skip("its test cannot run here")
    assert "1 failed" in result.stdout, result.stdout + result.stderr


# It shows once in several hundred thousand schedules. Any start finds it, and this one at once.
FIRST_SEEDS = {"G4 a release keeps the count": 891_000}


@pytest.fixture(scope="session")
def explorer(tmp_path_factory):
    return Explorer.build(tmp_path_factory.mktemp("explorer"))


@pytest.mark.slow
@pytest.mark.parametrize("protection", EXPLORED_REMOVALS)
def test_explorer_notices_removal(explorer, tmp_path, protection):
    file, text, replacement = EXPLORED_REMOVALS[protection]
    original = ROOT / "trl_shared" / file
    source = tmp_path / original.name
    source.write_text(original.read_text().replace(text, replacement))
    result = explorer.with_source(source).run(FIRST_SEEDS.get(protection, 0), 2_000_000)
    print(result.stdout)
    assert result.stdout.startswith("seed ")
