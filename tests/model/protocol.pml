/* The protocol of docs/guarantees.md: three writers share two journals and a ring of two
 * slots, beside one reader. A writer may die after any store, also while it finishes a dead
 * writer's copy. A pause needs no modelling: spin tries every schedule.
 *
 * A row has two columns. An append fills both; an edit adds one to column b of the newest
 * row, on condition that nobody edited it since it was read.
 *
 * -DFIRST, -DSECOND and -DTHIRD choose each writer's operation. The ring starts with one
 * row, so the second row appended wraps round. Each -DNO_... removes one protection.
 * Not modelled: edits of several rows, and progress (only safety and deadlock are checked).
 * Memory is sequentially consistent here; the C code labels the fences that make it so.
 */
#define SLOTS 2
#define JOURNALS 2

#define ADD1 1
#define ADD2 2
#define EDIT 3
#define EMPTY 4

#define IDLE 0
#define PROPOSED 1
#define COMMITTED 2

#define FREE 0
#define HELD 1
#define ORPHANED 2

#define NUMBER(w) ((w) / 4)
#define JOURNAL(w) ((w) / 2 % 2)
#define DESCRIPTOR(w) ((w) % 4)

typedef Extent { byte floor, cursor, edits };
typedef Change { byte first, count; bit edit };

/* The control file. */
byte word;
byte status[JOURNALS], phase[JOURNALS]; /* one word in C, so always accessed together */
byte mutex[JOURNALS];
Extent states[2 * JOURNALS];
Change changes[2 * JOURNALS];

/* The data files. A journal holds one value, which all its cells share. */
byte staged[JOURNALS];
byte a[SLOTS], b[SLOTS], stamp[SLOTS];

/* What the ring would hold if each operation happened at its commit point. */
byte true_a[SLOTS], true_b[SLOTS];
byte deaths, running = 3;

#define SET_STATE(to, from) to.floor = from.floor; to.cursor = from.cursor; to.edits = from.edits
#define SET_CHANGE(to, from) to.first = from.first; to.count = from.count; to.edit = from.edit
/* Zeroing locals that are no longer needed keeps the search small. */
#define FORGET(s) s.floor = 0; s.cursor = 0; s.edits = 0
#define CLEAR(c) c.first = 0; c.count = 0; c.edit = 0
#define TOUCHES(c, slot) (c.count == 2 || c.count == 1 && c.first % SLOTS == (slot))
#define HOLDS(c, ticket) (c.first <= (ticket) && (ticket) < c.first + c.count)
#define PENDING(j, w) (phase[j] == COMMITTED && NUMBER(status[j]) <= NUMBER(w) || \
                       phase[j] == PROPOSED && status[j] == (w))
#define STILL(j, s) (phase[j] != IDLE && status[j] == (s))

inline may_die() {
    if
    :: deaths < DEATHS -> deaths++; goto dead
    :: skip
    fi
}

/* Copies a committed change from journal j to the ring. Safe to repeat. */
inline finish(j) {
    atomic {
        SET_CHANGE(mine, changes[DESCRIPTOR(status[j])]);
#ifndef NO_STAMP
        if :: mine.edit && mine.count -> stamp[mine.first % SLOTS] = NUMBER(status[j]) :: else fi;
#endif
        may_die()
    }
    atomic {
        if :: !mine.edit && TOUCHES(mine, 0) -> a[0] = staged[j] :: else fi;
        if :: !mine.edit && TOUCHES(mine, 1) -> a[1] = staged[j] :: else fi;
        may_die()
    }
    atomic {
        if :: TOUCHES(mine, 0) -> b[0] = staged[j] :: else fi;
        if :: TOUCHES(mine, 1) -> b[1] = staged[j] :: else fi;
        may_die()
    }
    atomic { phase[j] = IDLE; status[j] = 0; CLEAR(mine); may_die() }
}

/* Locks journal j, then finishes or withdraws what a dead holder left in it. */
inline take(j) {
    atomic {
        mutex[j] != HELD -> mutex[j] = HELD; held = j;
        if :: phase[j] == IDLE -> goto taken :: else fi
    }
    w = word;
    atomic {
        if
#ifndef NO_RECOVERY
        :: phase[j] == COMMITTED || status[j] == w -> w = 0
#endif
        :: else -> w = 0; phase[j] = IDLE; status[j] = 0; goto taken
        fi
    }
    finish(j);
taken:
    skip
}

proctype writer(byte kind, value) {
    byte held = JOURNALS, j, other, w, seen, ticket, since, checked;
    Extent state;
    Change mine, theirs;

    /* The read that an edit starts from is the reader's business: here it is exact. */
    atomic {
        if
        :: kind == EDIT ->
            since = NUMBER(word);
            ticket = states[DESCRIPTOR(word)].cursor - 1;
            value = true_b[ticket % SLOTS] + 1
        :: else
        fi
    }
start:
    atomic { if :: mutex[0] != HELD -> j = 0 :: mutex[1] != HELD -> j = 1 fi }
    take(j);
    staged[j] = value;
plan:
    atomic { w = word; other = 1 - j }
    d_step { SET_STATE(state, states[DESCRIPTOR(w)]) }
    atomic {
        if :: word != w -> w = 0; FORGET(state); goto plan :: else fi;
        CLEAR(mine);
        if
        :: kind == ADD1 || kind == ADD2 ->
            mine.first = state.cursor; mine.count = kind;
            state.cursor = state.cursor + kind;
            if :: state.cursor - state.floor > SLOTS -> state.floor = state.cursor - SLOTS :: else fi
        :: kind == EDIT ->
            mine.first = ticket; mine.count = (ticket >= state.floor); mine.edit = 1;
            state.edits++;
            /* An edit checks again only if another edit has come since it last did. */
            if :: checked == state.edits -> goto propose :: else -> checked = state.edits fi
        :: kind == EMPTY ->
            state.cursor = (state.cursor + SLOTS - 1) / SLOTS * SLOTS; state.floor = state.cursor
        fi
    }
#ifndef NO_WAIT
    atomic {
        if :: PENDING(other, w) -> seen = status[other] :: else -> goto clear fi
    }
    d_step { SET_CHANGE(theirs, changes[DESCRIPTOR(seen)]) }
    atomic {
        if
        :: STILL(other, seen) &&
           (TOUCHES(mine, 0) && TOUCHES(theirs, 0) || TOUCHES(mine, 1) && TOUCHES(theirs, 1)) ->
            phase[j] = IDLE; status[j] = 0; mutex[j] = FREE; held = JOURNALS;
            CLEAR(mine); CLEAR(theirs); FORGET(state); w = 0; checked = 0
        :: else -> seen = 0; CLEAR(theirs); goto clear
        fi
    }
    /* Waits with no journal. If the holder is dead, taking its journal finishes its copy. */
    atomic { (!STILL(other, seen) || mutex[other] != HELD) -> seen = 0; goto start }
#endif
clear:
    atomic {
        if
#ifndef NO_CONDITION
        :: mine.edit && mine.count && stamp[ticket % SLOTS] > since -> goto withdraw
#endif
        :: else
        fi
    }
propose:
    atomic { phase[j] = IDLE; status[j] = 0 }
    atomic {
#ifdef NO_SECOND_DESCRIPTOR
        seen = 4 * (NUMBER(w) + 1) + 2 * j;
#else
        seen = 4 * (NUMBER(w) + 1) + 2 * j + (DESCRIPTOR(w) == 2 * j);
#endif
        SET_STATE(states[DESCRIPTOR(seen)], state);
        SET_CHANGE(changes[DESCRIPTOR(seen)], mine);
        FORGET(state)
    }
    atomic { status[j] = seen; phase[j] = PROPOSED; may_die() }
#ifndef NO_MARK
    atomic {
        if
        :: status[JOURNAL(w)] == w && phase[JOURNAL(w)] == PROPOSED -> phase[JOURNAL(w)] = COMMITTED
        :: else
        fi;
        may_die()
    }
#endif
    atomic {
        if :: word != w -> seen = 0; w = 0; CLEAR(mine); goto plan :: else fi;
        word = seen; /* the commit point */
        if
        :: mine.edit && mine.count ->
            assert(true_b[ticket % SLOTS] + 1 == value); /* no edit is lost */
            true_b[ticket % SLOTS] = value
        :: else ->
            if :: TOUCHES(mine, 0) -> true_a[0] = value; true_b[0] = value :: else fi;
            if :: TOUCHES(mine, 1) -> true_a[1] = value; true_b[1] = value :: else fi
        fi;
        seen = 0; w = 0; CLEAR(mine);
        may_die()
    }
    finish(j);
withdraw:
    atomic {
        phase[j] = IDLE; status[j] = 0; mutex[j] = FREE;
        if
        :: false ->
dead:       mutex[held] = ORPHANED
        :: else
        fi;
        running--;
        held = 0; j = 0; other = 0; w = 0; seen = 0; ticket = 0; since = 0; value = 0; checked = 0;
        FORGET(state); CLEAR(mine)
    }
}

/* Reads one slot. It has no guard that can block, which is G4's promise to readers. */
proctype reader() {
    byte slot, w, ticket, j, seen, got_a, got_b, want_a, want_b, edits;
    Extent state;
    Change theirs;

    atomic {
        if :: slot = 0 :: slot = 1 fi;
        w = word; want_a = true_a[slot]; want_b = true_b[slot]
    }
    d_step { SET_STATE(state, states[DESCRIPTOR(w)]) }
    atomic {
        ticket = state.floor + (slot + SLOTS - state.floor % SLOTS) % SLOTS;
        if :: word != w || ticket >= state.cursor -> goto done :: else fi;
        edits = state.edits; FORGET(state)
    }
    do
    :: atomic { j == JOURNALS -> break }
    :: atomic { j < JOURNALS && !PENDING(j, w) -> j++ }
    :: atomic { j < JOURNALS && PENDING(j, w) -> seen = status[j] }
        d_step { SET_CHANGE(theirs, changes[DESCRIPTOR(seen)]) }
        atomic {
            if
#ifndef NO_JOURNAL_READ
            :: STILL(j, seen) && HOLDS(theirs, ticket) -> break
#endif
            :: else -> seen = 0; CLEAR(theirs); j++
            fi
        }
    od;
    got_a = (seen && !theirs.edit -> staged[j] : a[slot]);
    got_b = (seen -> staged[j] : b[slot]);
    /* The state again. One step will do, as the first reading shows that it cannot tear. */
    atomic {
        SET_STATE(state, states[DESCRIPTOR(word)]);
#ifndef NO_FLOOR_CHECK
        if :: ticket < state.floor -> goto done :: else fi;
#endif
        edits = (state.edits != edits); FORGET(state)
    }
    atomic { if :: edits && stamp[slot] > NUMBER(w) -> goto done :: else fi }
    atomic {
        if
#ifndef NO_JOURNAL_CHECK
        :: seen && !STILL(j, seen)
#endif
        :: else -> assert(got_a == want_a && got_b == want_b) /* G2, and G3's whole or absent */
        fi;
done:   slot = 0; w = 0; ticket = 0; j = 0; seen = 0; edits = 0;
        got_a = 0; got_b = 0; want_a = 0; want_b = 0;
        FORGET(state); CLEAR(theirs)
    }
}

init {
    byte j, slot;
    atomic {
        states[0].cursor = 1; a[0] = 5; b[0] = 5; true_a[0] = 5; true_b[0] = 5;
        run writer(FIRST, 10); run writer(SECOND, 20); run writer(THIRD, 30); run reader()
    }
    /* G1: at rest, each row is in the ring or in a dead writer's committed journal. */
    atomic {
        running == 0;
        for (slot : 0 .. SLOTS - 1) {
            j = 0;
            do
            :: j < JOURNALS && PENDING(j, word) && TOUCHES(changes[DESCRIPTOR(status[j])], slot) ->
                assert(mutex[j] == ORPHANED && staged[j] == true_b[slot]);
                break
            :: j == JOURNALS -> assert(a[slot] == true_a[slot] && b[slot] == true_b[slot]); break
            :: else -> j++
            od
        }
    }
}
