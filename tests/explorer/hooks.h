/* Included before the extension's sources. The scheduler may then switch, pause or kill a task
 * before each atomic operation, and before each word that memcpy moves to or from shared memory.
 * All tasks run on one thread, so memory is sequentially consistent and fences do nothing. */
#ifndef EXPLORER_HOOKS_H
#define EXPLORER_HOOKS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

void before_access(int line);
void after_write(const volatile void *address);
bool fails_spuriously(void);
void *copy_by_words(void *to, const void *from, size_t bytes, int line);

/* Replaces `*pointer` by `result` if `condition` holds, and returns what it was. Both may use the
 * names `old_` and `operand_`. */
#define UPDATE(pointer, operand, condition, result)                                                \
    ({                                                                                             \
        __auto_type word_ = (pointer);                                                             \
        __typeof__(*word_ + 0) operand_ = (operand);                                               \
        before_access(__LINE__);                                                                   \
        __typeof__(operand_) old_ = *word_;                                                        \
        if (condition) {                                                                           \
            *word_ = (result);                                                                     \
            after_write(word_);                                                                    \
        }                                                                                          \
        old_;                                                                                      \
    })

#define COMPARE_EXCHANGE(pointer, expected, value, is_weak)                                        \
    ({                                                                                             \
        __auto_type expected_ = (expected);                                                        \
        bool swaps_ = !((is_weak) && fails_spuriously());                                          \
        *expected_ = UPDATE(pointer, value, (swaps_ &= old_ == *expected_), operand_);             \
        swaps_;                                                                                    \
    })

#undef atomic_compare_exchange_strong
#undef atomic_compare_exchange_weak
#undef atomic_exchange
#undef atomic_fetch_add
#undef atomic_fetch_or
#undef atomic_load
#undef atomic_load_explicit
#undef atomic_store
#undef atomic_store_explicit
#undef atomic_thread_fence

#define atomic_compare_exchange_strong(p, expected, v) COMPARE_EXCHANGE(p, expected, v, false)
#define atomic_compare_exchange_weak(p, expected, v) COMPARE_EXCHANGE(p, expected, v, true)
#define atomic_exchange(p, v) UPDATE(p, v, true, operand_)
#define atomic_fetch_add(p, v) UPDATE(p, v, true, old_ + operand_)
#define atomic_fetch_or(p, v) UPDATE(p, v, true, old_ | operand_)
#define atomic_load(p) (before_access(__LINE__), *(p))
#define atomic_load_explicit(p, order) atomic_load(p)
#define atomic_store(p, v) ((void)atomic_exchange(p, v))
#define atomic_store_explicit(p, v, order) atomic_store(p, v)
#define atomic_thread_fence(order) ((void)0)
#define memcpy(to, from, bytes) copy_by_words(to, from, bytes, __LINE__)
#define memcmp(one, other, bytes) (before_access(__LINE__), memcmp(one, other, bytes))

/* The scheduler would miss these, so code that starts to use one must first define it above. */
#undef atomic_compare_exchange_strong_explicit
#undef atomic_compare_exchange_weak_explicit
#undef atomic_exchange_explicit
#undef atomic_fetch_add_explicit
#undef atomic_fetch_and
#undef atomic_fetch_and_explicit
#undef atomic_fetch_or_explicit
#undef atomic_fetch_sub
#undef atomic_fetch_sub_explicit
#undef atomic_fetch_xor
#undef atomic_fetch_xor_explicit

#endif
