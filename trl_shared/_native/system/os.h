/* Every system call of the extension. Functions that can fail return false or NULL with errno. */
#ifndef TRL_OS_H
#define TRL_OS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* Maps `length` bytes of a file and keeps no descriptor. Fails with EBADMSG if the file has
 * fewer than `*needed` bytes, which would be a SIGBUS later; or else sets that to its size. */
void *os_map(const char *path, size_t *needed, size_t length);
bool os_sync_page(void *address);
void os_unmap(void *address, size_t length);
/* Keeps a shared mapping valid, but no longer counts its pages as this process's memory. */
void os_forget_pages(void *address, size_t length);
/* Private, zeroed memory that costs nothing until it is touched. os_unmap frees it. */
void *os_allocate(size_t length);
/* Requests huge pages for fresh memory that is about to be filled. */
void os_expect_writes(void *address, size_t length);
/* Returns a file descriptor, or -1. */
int os_memory_file(const char *name);
/* Returns the file system's magic number, or 0. */
uint32_t os_file_system(const char *path);
/* Best effort. They save a gather misses of the TLB, and a new process most of its page faults.
 * `offset` is a multiple of 2 MiB. */
void os_prefer_huge_pages(int fd, size_t offset, size_t length);

/* Opens for reading and writing. Returns a file descriptor, or -1. */
int os_open(const char *path);
/* Preserves errno. */
void os_close(int fd);
/* Takes a shared lock, which lasts until every copy of the descriptor is closed. */
bool os_lock_range(int fd, uint64_t start, uint64_t length);
/* Returns the length of another descriptor's lock on `byte`, 0 if there is none, or -1 on error. */
int64_t os_locked_length(int fd, uint64_t byte);

/* Reinitializes `mutex` as a robust mutex and locks it. False if robust mutexes are unsupported. */
bool os_mutex_reset_and_lock(pthread_mutex_t *mutex);
void os_mutex_unlock(pthread_mutex_t *mutex);
/* Whether the kernel has set the owner-died bit. It does not do so for every owner's death. */
bool os_mutex_owner_died(pthread_mutex_t *mutex);

void os_sleep_while(_Atomic uint32_t *word, uint32_t value, double seconds);
void os_wake_all(_Atomic uint32_t *word);

/* These move what they can before the socket's timeout. They return how many bytes, or -1. */
int64_t os_send(int fd, struct iovec *runs, size_t count);
int64_t os_receive(int fd, struct iovec *runs, size_t count);
int64_t os_peek(int fd, struct iovec *runs, size_t count);
bool os_is_readable(int fd);
/* By the clock of Python's `time.monotonic`. */
double os_seconds(void);

/* The new thread blocks all signals except SIGBUS and SIGSEGV. */
bool os_start_thread(pthread_t *thread, void *(*work)(void *), void *argument);

void os_init(void);
uint32_t os_pid(void);

#endif
