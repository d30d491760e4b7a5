/* Every system call of the extension. Functions that can fail return false or NULL with errno. */
#ifndef TRL_OS_H
#define TRL_OS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Maps `length` bytes of a file and keeps no descriptor. Fails with EBADMSG if the file has
 * fewer than `needed` bytes, which would be a SIGBUS later. */
void *os_map(const char *path, size_t needed, size_t length);
bool os_sync_page(void *address);
void os_unmap(void *address, size_t length);
/* Private memory that is zero and costs nothing until it is used. os_unmap frees it. */
void *os_allocate(size_t length);
/* Asks for huge pages, where fresh memory is about to be filled. */
void os_expect_writes(void *address, size_t length);
/* A descriptor, or -1. */
int os_memory_file(const char *name);
/* The kernel's number for the kind of file system, or 0. */
uint32_t os_file_system(const char *path);
/* Only tries. `offset` is a multiple of 2 MiB. */
void os_prefer_huge_pages(int fd, size_t offset, size_t length);

/* For reading and writing. A descriptor, or -1. */
int os_open(const char *path);
/* Keeps errno. */
void os_close(int fd);
/* A shared lock, which lasts until every copy of the descriptor is closed. */
bool os_lock_range(int fd, uint64_t start, uint64_t length);
/* The length of another descriptor's lock on that byte, or 0 for none, or -1. */
int64_t os_locked_length(int fd, uint64_t byte);

/* Makes it a robust mutex, whatever its bytes were. False where there are no such mutexes. */
bool os_mutex_reset_and_lock(pthread_mutex_t *mutex);
void os_mutex_unlock(pthread_mutex_t *mutex);
/* Whether the kernel has marked it. It does not mark every one whose owner has died. */
bool os_mutex_owner_died(pthread_mutex_t *mutex);

void os_sleep_while(_Atomic uint32_t *word, uint32_t value, double seconds);
void os_wake_all(_Atomic uint32_t *word);

/* The thread takes no signals but those of its own faults. */
bool os_start_thread(pthread_t *thread, void *(*work)(void *), void *argument);

void os_init(void);
uint32_t os_pid(void);

#endif
